"""For each type of operation, when it treats the rows of a batch apart. Any other mixes them.

A rule returns what the outputs without an axis of rows are: `Kind.SUM` for a sum over the rows,
say. It returns `Kind.ROWS` if there must be no such output, and None if rows mix.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.engine.analysis.forms import Form, Kind
from tfdist.engine.analysis.sizes import FEW
from tfdist.internals.operations import ROW_WISE_CALL


class Site(NamedTuple):
    """An operation, some of whose inputs have rows."""

    operation: tf.Operation
    inputs: list[Form]
    axes: list[int | None]  # That of each input's rows.
    layer: int  # The length that one layer of rows has along that axis.

    def rank(self, index: int) -> int:
        return len(self.inputs[index].shape)

    def rows(self) -> list[tuple[int, int]]:
        """The axis of the rows and the rank, for each input that has rows."""
        return [(axis, self.rank(at)) for at, axis in enumerate(self.axes) if axis is not None]

    def names_rows(self, argument: int, of: int = 0) -> bool | None:
        """Whether an argument's axes include that of the rows, or None if they are not known."""
        if (named := self.inputs[argument].value) is None or self.axes[of] is None:
            return None
        return self.axes[of] in (np.ravel(named) % self.rank(of)).tolist()

    def cuts_between_layers(self, argument: int, place: int | slice) -> bool:
        """Whether an argument's offsets are whole layers at `place`, and fixed elsewhere."""
        form = self.inputs[argument]
        if form.value is None:
            return False
        moves = form.value != form.sizes[FEW].value
        chosen, moved = np.ravel(form.value[place]), np.ravel(moves[place])
        fit = np.where(moved, chosen % self.layer == 0, chosen == 0)
        return bool(fit.all() and moved.sum() == moves.sum())


type Rule = Callable[[Site], Kind | None]

ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh
    BesselI0 BesselI0e BesselI1 BesselI1e Betainc BiasAdd Bitcast BitwiseAnd BitwiseOr BitwiseXor
    Bucketize Cast Ceil CheckNumerics CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh
    Digamma Div DivNoNan Elu EluGrad EnsureShape Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv
    FloorMod Greater GreaterEqual Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr
    LookupTableFindV2 Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike
    Polygamma Pow Real RealDiv Reciprocal ReciprocalGrad RegexFullMatch RegexReplace Relu Relu6
    Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad Sigmoid
    SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square
    SquaredDifference StaticRegexFullMatch StaticRegexReplace StringJoin StringLength StringLower
    StringStrip StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Sub Tan
    Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike Zeta
""".split()  # noqa: SIM905
RANDOM = """
    StatelessRandomUniform StatelessRandomUniformV2 StatelessRandomUniformInt
    StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2 StatelessRandomNormal
    StatelessRandomNormalV2 StatelessTruncatedNormal StatelessTruncatedNormalV2
    StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomPoisson StatelessRandomBinomial
    StatelessMultinomial
""".split()  # noqa: SIM905
CREATING = {"BroadcastTo", "Fill", "Tile", *RANDOM}  # They make rows where they are told to.
# These do most of a model's work, so they are divided even where their input is whole already.
HEAVY = """
    MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv Conv2D Conv3D DepthwiseConv2dNative
    Conv2DBackpropInput Conv3DBackpropInputV2 CudnnRNNV3 ResourceGather
""".split()  # noqa: SIM905
HEAVY.append(ROW_WISE_CALL)
# For each operation that is linear: in which input, or None for all of them together.
LINEAR: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Add", "AddN", "AddV2", "ConcatV2", "Pack", "Sub")),
    **dict.fromkeys(("Cast", "DivNoNan", "EnsureShape", "ExpandDims", "Neg", "RealDiv"), (0,)),
    **dict.fromkeys(("Pad", "Reshape", "Slice", "Squeeze", "StridedSlice", "Sum"), (0,)),
    "StridedSliceGrad": (4,),
    "Transpose": (0,),
    "Mul": (0, 1),
}
# Inputs with these names say where or how much, so a micro-batch needs its own version of them.
SHAPES = {"shape", "dims", "multiples", "input_sizes", "orig_input_shape", "element_shape"}
OFFSETS = {"begin", "end", "size", "paddings", "size_splits", "num_segments"}
SEEDS = {"seed", "key", "counter"}
SETTINGS = {"axis", "dim", "dimension", "perm", "reduction_indices", "split_dim", "strides"}
SETTINGS |= {"filter_sizes", "block_shape", "crops", "depth", "k", "num_elements"}


def _always(site: Site) -> Kind:
    return Kind.ROWS


def _if(condition: object, kind: Kind = Kind.ROWS) -> Kind | None:
    return kind if condition else None


def _sparing_last(count: int) -> Rule:
    return lambda site: _if(all(axis < rank - count for axis, rank in site.rows()))


def _on_first_axis(kind: Kind = Kind.ROWS) -> Rule:
    def rule(site: Site) -> Kind | None:
        sized = [each for each in site.inputs[1:] if each.value_varies]
        return _if(
            all(axis == 0 for axis, _ in site.rows()) and not (site.axes[0] == 0 and sized), kind
        )

    return rule


def _along_other_axes(argument: int) -> Rule:
    return lambda site: _if(site.names_rows(argument) is False)


def _reduction(kind: Kind | None) -> Rule:
    def rule(site: Site) -> Kind | None:
        if not (over_rows := site.names_rows(1)):
            return _if(over_rows is False)
        rounds = kind is Kind.MEAN and not site.operation.outputs[0].dtype.is_floating
        return None if rounds else kind

    return rule


def _product(site: Site) -> Kind | None:
    return Kind.ROWS if None in site.axes else Kind.SUM


def _einsum(site: Site) -> Kind | None:
    terms = site.operation.get_attr("equation").decode().partition("->")[0].split(",")
    labels = set()
    for at, (term, axis) in enumerate(zip(terms, site.axes, strict=True)):
        if axis is not None:
            spanned = [str(n) for n in range(site.rank(at) - len(term) + 3, 0, -1)]
            before, dots, after = term.partition("...")
            labels.add([*before, *(spanned if dots else ()), *after][axis])
    return _if(len(labels) == 1, Kind.SUM)


def _gather(site: Site) -> Kind | None:
    table, indices = site.axes[:2]
    if table is None:
        return Kind.ROWS
    shared = site.operation.get_attr("batch_dims")
    if table < (shared + site.rank(1) if shared < 0 else shared):
        return _if(indices == table)
    return _if(indices is None and site.names_rows(2) is False)


def _segment_sum(site: Site) -> Kind | None:
    data, ids, _ = site.axes
    if site.inputs[2].value_varies:
        # The gradient of a gather within each row counts its places from the batch's first row.
        stays_in_row = site.inputs[1].stride == site.inputs[2].value
        return _if(data == ids == 0 and stays_in_row and "gradient" in site.operation.name)
    if ids is None:
        return _if(data is not None and data >= site.rank(1))
    return _if(data == ids, Kind.SUM)


def _tile(site: Site) -> Kind | None:
    multiples = site.inputs[1]
    if multiples.value is None:
        return None
    varying = np.flatnonzero(multiples.value != multiples.sizes[FEW].value)
    return _if(all(site.inputs[0].shape[axis] == 1 for axis in varying))


def _slice(site: Site) -> Kind | None:
    if (axis := site.axes[0]) is None or (size := site.inputs[2].value) is None:
        return None
    takes_all = size[axis] == site.inputs[0].shape[axis] and not site.inputs[1].value_varies
    return _if(takes_all or site.cuts_between_layers(1, axis))


def _strided_slice(site: Site) -> Kind | None:
    """The gradient's first input is the shape that the slice itself gets."""
    operation, first = site.operation, site.inputs[0]
    axis, rank = site.axes[0], len(first.shape)
    if operation.type.endswith("Grad") and first.value_varies and first.value is not None:
        axis, rank = int(np.argmax(first.value != first.sizes[FEW].value)), len(first.value)
    if axis is None or (strides := site.inputs[3].value) is None:
        return None

    def has(mask: str, place: int) -> bool:
        return bool(operation.get_attr(f"{mask}_mask") >> place & 1)

    places: list[int | None] = [p for p in range(len(strides)) if not has("new_axis", p)]
    dots = next((at for at, p in enumerate(places) if has("ellipsis", p or 0)), len(places))
    kept = places[dots + 1 :]
    place = [*places[:dots], *[None] * (rank - dots - len(kept)), *kept][axis]
    bounds = {"begin": 1, "end": 2}
    if place is not None and (strides[place] != 1 or has("shrink_axis", place)):
        return None
    return _if(
        all(
            not site.inputs[at].value_varies
            if place is None or has(name, place)
            else site.cuts_between_layers(at, place)
            for name, at in bounds.items()
        )
    )


def _pad(site: Site) -> Kind | None:
    axis = site.axes[0]
    if axis is None or (site.operation.type == "MirrorPad" and site.inputs[1].value_varies):
        return None
    return _if(site.cuts_between_layers(1, axis))


def _split(site: Site) -> Kind | None:
    return _if(site.names_rows(2) or not site.inputs[1].value_varies)


def _bias_gradient(site: Site) -> Kind | None:
    channels = 1 if site.operation.get_attr("data_format") == b"NCHW" else site.rank(0) - 1
    return _if(site.axes[0] != channels, Kind.SUM)


def _cudnn(kind: Kind) -> Rule:
    return lambda site: _if(site.axes[0] == int(site.operation.get_attr("time_major")), kind)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    **dict.fromkeys([*ELEMENTWISE, *RANDOM], _always),
    # The lengths of their outputs tell whether these have kept the layers of rows whole.
    **_each("BroadcastTo ConcatV2 ExpandDims Fill OneHot Pack Reshape Split Squeeze", _always),
    **_each("Transpose ConjugateTranspose", _always),
    **_each(
        """Softmax LogSoftmax TopKV2 NthElement FFT IFFT RFFT IRFFT MatrixDiagV3
        StatelessMultinomial Cross HSVToRGB RGBToHSV""",
        _sparing_last(1),
    ),
    **_each(
        """MatrixBandPart MatrixDiagPartV3 MatrixInverse MatrixDeterminant LogMatrixDeterminant
        MatrixSolve MatrixTriangularSolve Cholesky FFT2D IFFT2D RFFT2D IRFFT2D""",
        _sparing_last(2),
    ),
    **_each(
        """AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad
        BatchToSpaceND Conv Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2 DepthToSpace
        DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput ExtractImagePatches
        ImageProjectiveTransformV3 InTopKV2 LRN LRNGrad LowerBound MaxPool MaxPool3D MaxPool3DGrad
        MaxPoolGrad MaxPoolGradGrad ResizeArea ResizeBicubic ResizeBicubicGrad ResizeBilinear
        ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad ScaleAndTranslate
        ScaleAndTranslateGrad SoftmaxCrossEntropyWithLogits SpaceToBatchND SpaceToDepth
        SparseSoftmaxCrossEntropyWithLogits UpperBound""",
        _on_first_axis(),
    ),
    **_each(
        """Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter""",
        _on_first_axis(Kind.SUM),
    ),
    **_each("ArgMax ArgMin Cumprod Cumsum CumulativeLogsumexp ReverseV2", _along_other_axes(1)),
    **_each("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3", _product),
    **_each("GatherV2 ResourceGather", _gather),
    **_each("Max Any", _reduction(Kind.MAX)),
    **_each("Min All", _reduction(Kind.MIN)),
    **_each("Prod EuclideanNorm", _reduction(None)),
    **_each("Pad PadV2 MirrorPad", _pad),
    **_each("StridedSlice StridedSliceGrad", _strided_slice),
    ROW_WISE_CALL: _on_first_axis(Kind.SUM),
    "BiasAddGrad": _bias_gradient,
    "CudnnRNNV3": _cudnn(Kind.OPAQUE),
    "CudnnRNNBackpropV3": _cudnn(Kind.SUM),
    "DenseBincount": lambda site: _if(site.axes[0] == 0 and site.rank(0) == 2),
    "Einsum": _einsum,
    "GatherNd": lambda site: _if(site.axes[0] is None and site.axes[1] != site.rank(1) - 1),
    "L2Loss": lambda _: Kind.SUM,
    "Mean": _reduction(Kind.MEAN),
    "ReverseSequence": lambda site: _if(site.axes[0] == site.operation.get_attr("batch_dim")),
    "Roll": lambda site: _if(site.names_rows(2) is False),
    "ScatterNd": lambda site: _if(
        site.axes == [0, 0, None] and not site.inputs[2].value_varies, Kind.SUM
    ),
    "Slice": _slice,
    "SplitV": _split,
    "Sum": _reduction(Kind.SUM),
    "Tile": _tile,
    "Unpack": lambda site: _if(site.axes[0] != site.operation.get_attr("axis") % site.rank(0)),
    "UnsortedSegmentSum": _segment_sum,
}
