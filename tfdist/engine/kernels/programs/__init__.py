"""The Triton programs. Only a child process imports them: Triton and TensorFlow clash over LLVM.

Every argument but the constants is an array, and sizes come in an array too, so that one compiled
program serves all shapes. A fixed number of blocks take the tiles of work in turn.
"""
