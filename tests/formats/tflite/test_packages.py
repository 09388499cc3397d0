"""nnpackage, as a folder and as a zip."""

import io
import json
import zipfile

import numpy as np
import pytest

from shohin.errors import ModelError, UnsupportedError
from shohin.formats import tflite
from shohin.formats.writing import write_model
from tests.formats.tflite.building import Tensor, build, constant, fed, read, run, single, written
from tests.support import assert_close, shared_path

X = np.float32([1, 2, 3])
ADDER = build(single("ADD", [X, constant(X * 10, name="w")]), identifier=b"CIR0")


def members(**manifest):
    manifest = {"models": ["m.circle"], "model-types": ["circle"], **manifest}
    return {"m.circle": ADDER, "metadata/MANIFEST": json.dumps(manifest).encode(), "notes": b"kept"}


def zipped(files, root="", compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, contents in files.items():
            archive.writestr(root + name, contents)
    return file.getvalue()


def folder(path, files):
    for name, contents in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(contents)
    return path


def test_recognises():
    assert all(tflite.recognises(memoryview(each)) for each in (ADDER, zipped(members())))
    others = (b"", b"PK\3\4", zipped({"archive/data.pkl": b""}), b"<html>Not found</html>")
    assert not any(tflite.recognises(memoryview(each)) for each in others)


def test_onerts_package_is_its_model():
    x = np.load(shared_path("onert/onert_run.npz"))["x"][:1]
    expected = run(shared_path("onert/pkg/m.circle").read_bytes(), x)
    assert_close(run(shared_path("onert/pkg"), x)[0], expected[0], 0)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("root", ["", "package/"])
def test_zip_runs_and_is_written_back(root, compression):
    contents = zipped(members(), root, compression)
    assert_close(run(contents, X)[0], X * 11)
    exported = written(read(contents).with_tensors({"w": X}), classes="a,b")
    assert_close(run(exported, X)[0], X * 2)
    assert read(exported).metadata == {"classes": "a,b"}
    assert zipfile.ZipFile(io.BytesIO(exported)).read(root + "notes") == b"kept"


def test_folder_is_written_back(tmp_path):
    source, files = tflite.read_package(folder(tmp_path / "in", members())), {}
    source.with_tensors({"w": X}).write(lambda name: files.setdefault(name, io.BytesIO()), {})
    copy = folder(tmp_path / "out", {name[1:]: file.getvalue() for name, file in files.items()})
    assert_close(run(copy, X)[0], X * 2)
    assert (copy / "notes").read_bytes() == b"kept"


def connected(**changes):
    quantized = fed(X.astype(np.int8), 0.5, -3)
    manifest = {
        "models": ["second.tflite", "m.circle"],
        "model-types": ["tflite", "circle"],
        "pkg-inputs": ["1:0:0"],
        "pkg-outputs": ["0:0:0", "1:0:0"],
        "model-connect": [{"from": "1:0:0", "to": ["0:0:0"]}],
    }
    second = build(single("NEG", [quantized], outputs=Tensor(np.int8, 0.5)))
    return zipped({**members(**manifest | changes), "second.tflite": second})


def test_models_feed_each_other_across_types():
    negated, total = run(connected(), X)
    assert_close(total, X * 11)
    assert_close(negated, (-X * 22).astype(np.int8))
    source = read(connected())
    assert [spec.name for spec in source.outputs] == ["0:t1", "1:t2"]
    assert_close(run(written(source.with_tensors({"1:w": X})), X)[0], (-X * 4).astype(np.int8))


@pytest.mark.parametrize(
    "changes",
    [
        {"pkg-inputs": []},
        {"pkg-outputs": ["2:0:0"]},
        {"model-connect": [{"from": "0:0:0", "to": ["0:0:0"]}]},
        {"model-connect": [{"to": "0:0:0"}]},
        {"models": []},
        {"models": "m.circle"},
        {"models": ["absent.circle", "m.circle"]},
        {"models": ["notes", "m.circle"]},
    ],
)
def test_bad_manifests(changes):
    with pytest.raises(ModelError):
        read(connected(**changes))


def test_other_model_types_are_refused():
    with pytest.raises(UnsupportedError, match="tvn"):
        read(zipped(members(**{"model-types": ["tvn"]})))


def test_models_stay_inside_the_package(tmp_path):
    (tmp_path / "outside.circle").write_bytes(ADDER)
    linked = folder(tmp_path / "linked", members(models=["link.circle"]))
    (linked / "link.circle").symlink_to(tmp_path / "outside.circle")
    climbing = folder(tmp_path / "climbing", members(models=["../outside.circle"]))
    absolute = folder(tmp_path / "absolute", members(models=[str(tmp_path / "outside.circle")]))
    for package in (linked, climbing, absolute):
        with pytest.raises(ModelError, match="folder"):
            tflite.read_package(package)


@pytest.mark.parametrize("name", ["../notes", "/notes", "a/../../notes", "..\\notes"])
def test_a_member_outside_the_zips_folder_is_refused(name):
    with pytest.raises(ModelError, match="outside the package's folder"):
        read(zipped({**members(), name: b""}))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [(b"", "empty"), (b"version https://git-lfs", "a Git LFS pointer"), (b"text", "neither")],
)
def test_a_model_that_is_none_is_named(contents, cause, tmp_path):
    with pytest.raises(ModelError, match=f"^{tmp_path}: 'm.circle': it is {cause}"):
        tflite.read_package(folder(tmp_path, {**members(), "m.circle": contents}))


def test_other_files_in_a_folder_do_not_stop_its_export(tmp_path, caplog):
    package = folder(tmp_path / "in", {**members(), "card.html": b"<html></html>"})
    (tmp_path / "licence").write_text("outside")
    (package / "licence").symlink_to(tmp_path / "licence")
    write_model(tflite.read_package(package), tmp_path / "out", {})
    assert (tmp_path / "out/card.html").read_bytes() == b"<html></html>"
    assert not (tmp_path / "out/licence").exists() and "leaves out 'licence'" in caplog.text


def test_a_member_that_unpacks_to_far_more_than_the_zip_is_refused():
    contents = zipped({**members(), "m.circle": bytes(2**25)}, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(ModelError, match="would unpack"):
        read(contents)
