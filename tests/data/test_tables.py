"""Several files, Parquet, columns of several types, and ids that keep their digits."""

import gzip

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from keras import layers

import tfdist
from tests.data.support import in_order, save
from tests.data.test_csv import table
from tests.support import assert_close, build_on
from tfdist.data import from_arrays, from_csv, from_parquet

IDS = [123456789, 123456790, 2**53 + 1]
PEOPLE = {
    "user": IDS,
    "city": ["Bonn", "", "Köln, Süd"],
    "zip": ["01067", "50667", "53111"],
    "member": [True, False, True],
    "height": [1.5, 2.0, 0.25],
    "label": ["no", "yes", "no"],
}


def parquet(tmp_path, columns, **options):
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    return from_parquet(tmp_path / "t.parquet", 2, shuffle=False, **options)


def csv(tmp_path, columns, **options):
    return table(tmp_path, pd.DataFrame(columns).to_csv(index=False), **options)


def plain(x):
    return {
        k: [e.decode() if isinstance(e, bytes) else e for e in v.tolist()] for k, v in x.items()
    }


@pytest.fixture(params=[csv, parquet])
def stored(request, tmp_path):
    return lambda columns, **options: request.param(tmp_path, columns, **options)


def test_each_column_keeps_its_type(stored):
    people = stored(PEOPLE, as_dict=True)
    x, y = in_order(people)
    assert plain(x) == {name: cells for name, cells in PEOPLE.items() if name != "label"}
    assert [x[name].dtype for name in ("user", "member", "height")] == ["int64", bool, "float32"]
    assert y.tolist() == [0, 1, 0] and people.class_names == ["no", "yes"]
    assert people.column("city").tolist() == PEOPLE["city"]


def test_types_may_be_given(stored):
    x, _ = in_order(stored(PEOPLE, features={"User": str, "zip": int, "height": None}))
    expected = {"User": list(map(str, IDS)), "zip": [1067, 50667, 53111]}
    assert plain(x) == expected | {"height": PEOPLE["height"]}


def test_one_column_of_text_is_x_itself(stored):
    assert in_order(stored(PEOPLE, features="city"))[0].tolist()[:2] == [b"Bonn", b""]
    assert in_order(stored(PEOPLE, features="height"))[0].tolist() == [[1.5], [2], [0.25]]


def test_ids_keep_every_digit_as_features_and_as_labels(stored):
    columns = {"user": IDS, "member": PEOPLE["member"], "label": IDS[::-1]}
    x, y = in_order(stored(columns))
    assert x.tolist() == [[IDS[0], 1], [IDS[1], 0], [IDS[2], 1]] and y.tolist() == IDS[::-1]
    _, both = in_order(stored(columns, label=["user", "label"]))
    assert both.T.tolist() == [IDS, IDS[::-1]]
    assert in_order(stored({"a": [1, 2**24, 2**30]})).dtype == "float32"


def test_ids_that_were_saved_as_floats_or_have_gaps(tmp_path):
    content = "user,n\n123456789.0,1\n,2\n"
    assert in_order(table(tmp_path, content, blank=2**53 + 1))[:, 0].tolist() == IDS[::2]
    assert in_order(table(tmp_path, content, blank=0, as_dict=True))["user"].tolist() == [IDS[0], 0]
    with_gap = parquet(tmp_path, {"user": [IDS[2], None]}, blank={"user": -1})
    assert in_order(with_gap).ravel().tolist() == [IDS[2], -1]


def test_ids_past_int64_are_text(stored):
    x = in_order(stored({"hash": np.array([2**64 - 1, 5], np.uint64)}, as_dict=True))
    assert plain(x) == {"hash": [str(2**64 - 1), "5"]}


def test_a_matrix_that_must_round_an_id_says_so(stored, caplog):
    stored(PEOPLE, features=["height", "user"])
    from_arrays(pd.DataFrame(PEOPLE)[["height", "user"]], 2)
    assert caplog.text.count("'user' holds 123456789, which becomes 123456792") == 2


@pytest.mark.parametrize(
    "given",
    [
        pd.DataFrame({"user": IDS, "member": [True, False, True]}),
        pd.DataFrame({"user": pd.array(IDS, "Int64"), "member": pd.Categorical([1, 0, 1])}),
        pd.DataFrame({"user": np.array(IDS, np.uint64), "member": [1.0, 0.0, 1.0]}),
        np.array([[IDS[0], True], [IDS[1], False], [IDS[2], True]], object),
    ],
)
def test_ids_in_arrays_of_several_types_keep_every_digit(given):
    assert in_order(from_arrays(given, 2)).tolist() == [[IDS[0], 1], [IDS[1], 0], [IDS[2], 1]]


def test_blanks_by_column(stored):
    columns = {"a": [1.0, None], "b": [None, "x"], "c": [None, True], "d": ["y", None]}
    x = in_order(stored(columns, as_dict=True, blank={"a": 0.5, "b": "none", "c": False}))
    assert plain(x) == {"a": [1, 0.5], "b": ["none", "x"], "c": [False, True], "d": ["y", ""]}


def test_several_csv_files_go_by_their_own_headers_and_folders(tmp_path):
    for value, name in enumerate(["a/1.png", "b/1.png", "b/2.png"]):
        save(tmp_path / name, value)
    (tmp_path / "a/list.csv").write_text("path,label\n1.png,dog\n")
    (tmp_path / "a/none.csv").write_text("path,label\n")
    (tmp_path / "b/list.csv.gz").write_bytes(gzip.compress(b"Label;Path\ncat;1.png\ndog;2.png\n"))
    listed = [tmp_path / "a/list.csv", tmp_path / "b/list.csv.gz"]
    for files in (tmp_path, tmp_path / "*/*.csv*", listed):
        x, y = in_order(from_csv(files, 2, image_size=2))
        assert x[:, 0, 0, 0].tolist() == [0, 1, 2] and y.tolist() == [1, 0, 1]


def test_an_error_names_the_file_among_several(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n3,4\n")
    (tmp_path / "2.csv").write_text("b,a,c\n5,6,7\n8,x,9\n")
    with pytest.raises(ValueError, match=r"line 3 of .*2.csv, column 'a' holds 'x'"):
        from_csv(tmp_path, 2, features=["a"])
    with pytest.raises(ValueError, match=r"1.csv has no column 'c'"):
        from_csv(tmp_path, 2, label="b")


def test_a_partitioned_folder_of_parquet_files(tmp_path):
    frame = pd.DataFrame({"a": [1, 2, 3], "label": ["x y", "z", "x y"]}, index=[7, 5, 9])
    frame.to_parquet(tmp_path, partition_cols=["label"])
    (tmp_path / "_SUCCESS").touch()
    rows = from_parquet(tmp_path, 2)
    assert [each.tolist() for each in in_order(rows)] == [[[1], [3], [2]], [0, 0, 1]]
    assert rows.class_names == ["x y", "z"] and rows.column("a").tolist() == [1, 3, 2]


def test_parquet_lists_bytes_and_categories(tmp_path):
    columns = {
        "vector": [[1.0, 2.0], [3.0, 4.0]],
        "grid": [[[1], [2]], [[3], [4]]],
        "raw": [b"\xff", b"\0"],
        "kind": pa.array(["u", "v"]).dictionary_encode(),
        "label": [[0, 1], [1, 0]],
    }
    x, y = in_order(parquet(tmp_path, columns, as_dict=True))
    assert y.tolist() == columns.pop("label")
    assert {name: each.tolist() for name, each in x.items()} == columns | {"kind": [b"u", b"v"]}


@pytest.mark.parametrize(
    ("read", "columns", "options", "message"),
    [
        (csv, PEOPLE, {}, "'city' .*cannot be a feature.*as_dict=True"),
        (parquet, PEOPLE, {"features": ["zip", "label"]}, "row 0 .*as_dict=True"),
        (csv, {"a": ["1", "2", "n/a"]}, {"as_dict": True}, r"line 4 .*features=\{'a': str\}"),
        (csv, {"a": ["1.23457E+11"]}, {"features": {"a": int}}, "with all its digits"),
        (csv, {"a": [str(2**64)]}, {"features": {"a": int}}, "too long for int64"),
        (csv, {"a": ["yes", "maybe"]}, {"features": {"a": bool}}, "line 3 .*true or false"),
        (parquet, {"a": [1.5]}, {"features": {"a": int}}, "whole number"),
        (parquet, {"a": [1.0, np.nan]}, {}, "row 1 .*'a' is empty.*blank="),
        (parquet, {"a": [1]}, {"label": "b"}, "no column 'b'. Its header names 'a'"),
        (parquet, {"a": [1]}, {"blank": {"b": 0}}, "no column 'b'"),
        (parquet, {"a": [[1], [None]]}, {"as_dict": True}, "row 1 .*without gaps"),
        (parquet, {"a": [{"b": 1}]}, {"as_dict": True}, "'a' .*is of type struct"),
    ],
)
def test_what_is_doubtful_is_named(tmp_path, read, columns, options, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, columns, **options)


def test_files_of_another_kind_or_type_are_named(tmp_path):
    csv(tmp_path, {"a": [1]})
    parquet(tmp_path, {"a": [1]})
    with pytest.raises(ValueError, match="Read it with from_parquet"):
        from_csv(tmp_path / "t.parquet", 2)
    with pytest.raises(ValueError, match=r"t.csv cannot be read as Parquet"):
        from_parquet(tmp_path / "t.csv", 2)
    pq.write_table(pa.table({"a": ["x"]}), tmp_path / "u.parquet")
    with pytest.raises(ValueError, match=r"int64 in .*t.parquet and large_string in .*u.parquet"):
        from_parquet(tmp_path, 2)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"a": [1, 2], "b": ["x", None]}), r"\['b'\] has no value in row 1"),
        (pd.DataFrame({"a": pd.array([1, None], "Int64")}), r"\['a'\] has no value in row 1"),
        (pd.DataFrame({"a": [1], "b": pd.to_datetime(["2020"])}), r"\['b'\] .*Convert times"),
    ],
)
def test_bad_frames(frame, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_arrays(frame, 2)


def test_a_frame_s_columns_go_to_the_inputs_of_their_names():
    inputs = [keras.Input((1,), name="height"), keras.Input((1,), dtype="int64", name="user")]
    model, frame = keras.Model(inputs, inputs), pd.DataFrame(PEOPLE)
    found = tfdist.predict(model, frame, verbose=0)
    assert [each.ravel().tolist() for each in found] == [PEOPLE["height"], IDS]
    with pytest.raises(ValueError, match="no column 'user', which is an input"):
        tfdist.predict(model, frame[["height"]])


def test_audit_tells_long_ids_apart():
    ids = np.array([[2**53], [2**53 + 1]])
    assert tfdist.data.audit(iter([ids]), expected=ids).ok
    assert not tfdist.data.audit(iter([ids[[0, 0]]]), expected=ids).ok


def test_a_model_with_its_own_look_ups_trains_as_in_keras(tmp_path):
    def build():
        dtypes = {"user": "int64", "city": "string", "member": "bool", "height": "float32"}
        inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
        parts = [
            layers.IntegerLookup(vocabulary=IDS, output_mode="one_hot")(inputs["user"]),
            layers.StringLookup(vocabulary=["Bonn"], output_mode="one_hot")(inputs["city"]),
            inputs["member"],
            inputs["height"],
        ]
        joined = layers.Concatenate()([keras.ops.cast(each, "float32") for each in parts])
        model = keras.Model(inputs, layers.Dense(1)(joined))
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    names, y = ["user", "city", "member", "height"], np.array([0, 1, 0])
    x = {name: np.array(PEOPLE[name], object if name == "city" else None) for name in names}
    options = {"epochs": 2, "shuffle": False, "verbose": 0}
    reference, model = build_on(None, build), build_on(2, build)
    reference.fit(x, y, batch_size=2, **options | {"epochs": 4})
    tfdist.fit(model, csv(tmp_path, PEOPLE, features=names, as_dict=True), **options)
    tfdist.fit(model, pd.DataFrame(PEOPLE), y, batch_size=2, **options)
    assert_close(model.get_weights(), reference.get_weights())
