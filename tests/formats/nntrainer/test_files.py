"""INI files as people save them, broken ones, weights files, backbones and exports."""

import random
import re

import numpy as np
import pytest

import shohin
from shohin import ops
from shohin.formats.detect import read_model
from shohin.formats.files import ModelFile
from tests.formats.nntrainer.support import ini, normal, only, read, saved
from tests.support import assert_close, source_meaning

CLEAN = ini(
    Model="loss = cross | batch_size = 4 | epochs = 2",
    Optimizer="type = adam | learning_rate = 0.01 | decay_rate = 0.5 | decay_steps = 10",
    train_set="type = file | path = 1.dat",
    x="type = input | input_shape = 2:6:6 | normalization = true",
    conv="type = conv2d | filters = 3 | kernel_size = 3,3 | padding = same | stride = 1,1",
    norm="type = batch_normalization | activation = relu",
    pool="type = pooling2d | pooling = average | pool_size = 2,2 | stride = 2,2",
    rows="type = reshape | target_shape = 1:3:9",
    parts="type = split | axis = 3 | split_number = 3",
    memory="type = lstm | input_layers = parts(0) | unit = 2",
    gated="type = gru | input_layers = parts(2) | unit = 2 | clip_grad_by_norm = 1",
    joined="type = concat | input_layers = memory, gated | flatten = true",
    head="type = fully_connected | unit = 3 | activation = softmax",
)
DENSE = "type = fully_connected | input_shape = 2 | unit = 3"


def from_bytes(contents):
    return read_model(ModelFile(memoryview(contents), None))


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.upper().replace("DAT\n", "dat\n").encode(),
        ("Modèle n° 2\n\n; réseau\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("\n", " \t# why = this\n\n  ").encode(),
        CLEAN.replace("\n", ";\n").replace(" = ", "=").rstrip().encode(),
        re.sub("= (.*)", r'= "\1" # quoted', CLEAN).encode(),
        re.sub("= (.*)", "=\xa0\u201c\\1\u201d", CLEAN).encode(),
        re.sub(r"([,:\[\]])", r" \1 ", CLEAN).encode(),
    ],
    ids=range(12),
)
def test_files_as_people_save_them(contents):
    clean, found, x = from_bytes(CLEAN.encode()), from_bytes(contents), normal(2, 2, 6, 6)
    assert found.training == clean.training
    np.testing.assert_array_equal(source_meaning(found, x), source_meaning(clean, x))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stride = 1,1", "strides = 1,1", "line 22: .conv. has no key 'strides'.*mean 'stride'"),
        ("2:6:6", "2,6,6", "input_shape is '2,6,6', .*write 2:6:6"),
        ("2:6:6", "(2, 6, 6)", "input_shape is .*write 2:6:6"),
        ("1:3:9", "1 x 3 x 9", "target_shape is .*write 1:3:9"),
        ("3,3", "3x3", "kernel_size is '3x3', .*write 3,3"),
        ("pool_size = 2,2", "pool_size = 2:2", "pool_size is .*write 2,2"),
        ("unit = 3", "unit = 3 4", "expected one whole number"),
        ("unit = 3", "unit = 3\nname = other", "named by its heading"),
        ("epochs = 2", "input_layers = conv", "names of the model's inputs: x"),
        ("filters", "filtres", "line 19: .*did you mean 'filters'"),
        ("batch_size", "batchsize", "line 3: .*did you mean 'batch_size'"),
        ("type = conv2d", "tpye = conv2d", "line 18: .*needs the key 'type', and has 'tpye'"),
        ("conv2d", "conv2", "'conv2' on line 18 .*did you mean 'conv2d'"),
        ("[Optimizer]", "[Optimiser]", "line 5: .*did you mean 'optimizer'"),
        ("relu", "rleu", "line 25: activation is 'rleu'.*did you mean 'relu'"),
        ("0.01", "0,01", "line 7: learning_rate is '0,01'.*decimal mark"),
        ("filters = 3", "filters = 1,024", "line 19: filters is '1,024'"),
        ("filters = 3", "filters =", "line 19: 'filters' has no value"),
        ("filters = 3", "filters 3", "line 19: expected 'key = value'"),
        ("filters = 3", "filters = 3\nfilters = 4", "line 20: .*another value on line 19"),
        ("filters = 3", "filters = 2000000000", "too large"),
        ("[pool]", "[Conv]", r"\[Conv\] is already on line 17"),
        ("memory, gated", "memory, gate", "names 'gate', which is not a layer.*mean 'gated'"),
        ("parts(0)", "head", "cycle"),
        ("parts(2)", "parts(3)", "'parts' has no output 3"),
        ("1:3:9", "1:3:8", "expected a shape of 27 elements"),
        ("softmax", "relu", "needs the activation softmax or sigmoid"),
        ("[Model]", "[Modle]", "line 1: .*did you mean 'model'"),
        ("[Model]", "[tool]", "not an NNTrainer model"),
        (" = ", ": ", "line 2: expected 'key = value'"),
        ("type = conv2d", "type = conv2d\nshared_from = conv", "line 17: .* cycle"),
        ("[Model]", "", "line 2: .* comes before any"),
        ("epochs = 2", "optimizer = sgd", "the optimizer is on line 4 too"),
        ("pooling = average", "pooling = global_max", "takes no pool_size"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(shohin.ModelError, match=message):
        shohin.load(CLEAN.replace(old, new).encode())


def test_a_decimal_comma_does_not_pass_for_a_list():
    steps = "type = step | iteration = 5,6 | learning_rate = 0.1, 0,01"
    with pytest.raises(shohin.ModelError, match=r"line 6: .*decimal mark"):
        from_bytes(ini(Model="loss = mse", LearningRateScheduler=steps, dense=DENSE).encode())


def test_all_unsupported_layers_are_listed():
    text = CLEAN.replace("= lstm", "= attention").replace("= gru", "= permute")
    with pytest.raises(shohin.UnsupportedError, match=r"'attention' on line.*'permute' on line"):
        from_bytes(text.encode())


def test_mutated_files_give_only_model_errors():
    chance, loaded = random.Random(0), 0
    words = [
        *re.findall(r"\w+", CLEAN),
        "",
        "0",
        "-1",
        "1e999",
        "nan",
        "9" * 9,
        "9" * 5000,
        *'[]=,:("\0',
    ]
    extra = ["shared_from = head", "distribute = true", "backbone = x", "input_shape = 7"]
    for _ in range(1500):
        pieces = re.split(r"(\W)", CLEAN)
        for _ in range(chance.randint(1, 3)):
            place = chance.randrange(len(pieces))
            if pieces[place] == "\n":
                pieces[place] += chance.choice([*extra, *CLEAN.splitlines()]) + "\n"
            else:
                pieces[place] = chance.choice(words)
        contents = bytearray("".join(pieces).encode())
        if chance.random() < 0.2:
            contents[chance.randrange(len(contents))] = chance.randrange(256)
        if chance.random() < 0.1:
            del contents[chance.randrange(len(contents)) :]
        try:
            source = from_bytes(bytes(contents))
        except shohin.ShohinError:
            continue
        inputs = [ops.argument((2, *spec.shape[1:]), spec.dtype) for spec in source.inputs]
        tensors = {
            name: ops.argument(weight.shape, np.float32)
            for name, weight in source._model.network.weights.items()
        }
        outputs = source.lower(inputs, tensors).outputs
        assert [each.shape[1:] for each in outputs] == [spec.shape[1:] for spec in source.outputs]
        loaded += 1
    assert loaded > 15


def test_a_long_chain_needs_no_recursion():
    layers = {f"layer{number}": "type = identity" for number in range(5000)}
    assert from_bytes(ini(first=DENSE, **layers).encode()).outputs[0].name == "layer4999"


def test_the_layers_of_every_backbone_count_towards_the_limit(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.ini").write_text("[layer]\ntype = identity\n" * 50_000)
    path = saved(tmp_path, dense=DENSE, first="backbone = a.ini", second="backbone = b.ini")
    with pytest.raises(shohin.ModelError, match="more than 100,000 sections"):
        read(path)


def test_splits_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr("shohin.formats.nntrainer.network.MAXIMUM_TENSORS", 8)
    with pytest.raises(shohin.ModelError, match="over 8 tensors"):
        from_bytes(ini(parts="type = split | input_shape = 9 | axis = 3").encode())


def test_weights_that_cannot_fit_are_refused_before_any_is_drawn():
    layers = {f"layer{number}": "type = fully_connected | unit = 32768" for number in range(1025)}
    with pytest.raises(shohin.MemoryBudgetError, match=r"needs 4,194,4\d\d MiB"):
        from_bytes(ini(first=DENSE, **layers).encode())


def test_a_chain_of_shared_layers_has_one_owner(tmp_path):
    square, weights = "type = fully_connected | unit = 2", [normal(2, 2), normal(2)]
    path = saved(
        tmp_path,
        weights,
        a=f"{square} | input_shape = 2 | shared_from = b",
        b=f"{square} | shared_from = c",
        c=square,
    )
    expected = x = normal(1, 1, 1, 2)
    for _ in range(3):
        expected = expected @ weights[0] + weights[1]
    assert list(read(path).parameters) == ["c:weight", "c:bias"]
    assert_close(source_meaning(read(path), x)[0], expected)


@pytest.mark.parametrize(
    ("initializer", "deviation", "bound"),
    [
        ("lecun_normal", (1 / 180) ** 0.5, None),
        ("xavier_normal", (2 / 1080) ** 0.5, None),
        ("he_normal", (2 / 180) ** 0.5, None),
        ("lecun_uniform", (1 / 540) ** 0.5, (1 / 180) ** 0.5),
        ("xavier_uniform", (2 / 1080) ** 0.5, (6 / 1080) ** 0.5),
        ("he_uniform", (2 / 180) ** 0.5, (6 / 180) ** 0.5),
    ],
)
def test_initializers(initializer, deviation, bound):
    for keys in (
        "conv2d | input_shape=20:3:3 | filters=100 | kernel_size=3,3",
        "fully_connected | input_shape=180 | unit=900",
    ):
        text = ini(a=f"type={keys} | weight_initializer={initializer} | bias_initializer=ones")
        weight, bias = from_bytes(text.encode()).parameters.values()
        assert np.all(bias == 1)
        assert np.sqrt(np.mean(weight**2)) == pytest.approx(deviation, rel=0.02)
        largest = np.abs(weight).max()
        assert largest == pytest.approx(bound, rel=0.01) if bound else largest > 3 * deviation


@pytest.mark.parametrize("tail", [b"", bytes(8), b"adam" + bytes(72), b"adam" + bytes(80)])
def test_a_training_run_s_state_may_follow_the_weights(tmp_path, tail):
    path = saved(tmp_path, [np.arange(9)], dense=DENSE)
    with (tmp_path / "weights.bin").open("ab") as file:
        file.write(tail)
    assert read(path).parameters["dense:bias"].tolist() == [6, 7, 8]


@pytest.mark.parametrize("count", [0, 8, 10, 12])
def test_weights_of_another_model_are_refused(tmp_path, count):
    with pytest.raises(shohin.ModelError, match=f"36 bytes of weights.*has {4 * count}"):
        shohin.load(saved(tmp_path, [np.ones(count)], dense=DENSE))


def test_a_windows_path_finds_the_weights(tmp_path):
    (tmp_path / "out").mkdir()
    np.arange(9, dtype="<f4").tofile(tmp_path / "out" / "a.bin")
    source = read(saved(tmp_path, Model=r"save_path = .\out\a.bin", dense=DENSE))
    assert source.parameters["dense:bias"].tolist() == [6, 7, 8]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_a_path_with_accents_finds_the_weights(tmp_path, encoding):
    np.arange(9, dtype="<f4").tofile(tmp_path / "modèle.bin")
    (tmp_path / "net.ini").write_text(ini(Model="save_path = modèle.bin", dense=DENSE), encoding)
    assert read(tmp_path / "net.ini").parameters["dense:bias"].tolist() == [6, 7, 8]


@pytest.mark.parametrize(
    "name", ["out/Model.BIN", "out/modle.bin", "out/model.bn", "out/model", "outs/model.bin"]
)
def test_a_misspelt_name_does_not_pass_for_an_untrained_model(tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.bin").write_bytes(bytes(36))
    with pytest.raises(shohin.ModelError, match=r"line 2: save_path .*model\.bin'"):
        shohin.load(saved(tmp_path, Model=f"save_path = {name}", dense=DENSE))


def test_other_weights_nearby_are_no_misspelling(tmp_path):
    (tmp_path / "model1.bin").write_bytes(bytes(40))
    (tmp_path / "tuned.bin").write_bytes(bytes(36))
    settings = read(saved(tmp_path, Model="save_path = model.bin", dense=DENSE)).training
    assert settings.untrained and not settings.misspelling


def test_weights_that_appear_later_are_noticed(tmp_path, caplog):
    path, x = saved(tmp_path, Model="save_path = later.bin", dense=DENSE), normal(1, 1, 1, 2)
    assert only(shohin.load(path).run(x)).any()
    assert "no saved weights" in caplog.text
    np.zeros(9, "<f4").tofile(tmp_path / "later.bin")
    assert not only(shohin.load(path).run(x)).any()


@pytest.mark.parametrize(
    "sections", [{"Model": "save_path = ../a.ini", "dense": DENSE}, {"base": "backbone = ../a.ini"}]
)
def test_files_outside_the_folder_are_refused(tmp_path, sections):
    saved(tmp_path, file="a.ini", dense=DENSE)
    (tmp_path / "inner").mkdir()
    with pytest.raises(shohin.ModelError, match="outside the model's folder"):
        shohin.load(saved(tmp_path / "inner", **sections))


def test_a_backbone_cannot_contain_itself(tmp_path):
    with pytest.raises(shohin.ModelError, match="into itself"):
        shohin.load(saved(tmp_path, dense=DENSE, base="backbone = net.ini"))


def test_an_ini_backbone_is_frozen_when_asked_and_exported_inline(tmp_path):
    saved(tmp_path, file="base.ini", Model="epochs = 9", dense=f"{DENSE} | activation = tanh")
    weights, x = [normal(2, 3), normal(3), normal(3, 2), normal(2)], normal(1, 1, 1, 2)
    path = saved(
        tmp_path,
        weights,
        Model="loss = mse",
        base="backbone = base.ini | trainable = false",
        head="type = fully_connected | unit = 2",
    )
    trainer = shohin.Trainer(path)
    trainer.step(x, normal(1, 2))
    weight, bias = trainer.weights().values()
    trainer.export(tmp_path / "out" / "tuned.ini")
    exported = tmp_path / "out" / "tuned.ini"
    expected = np.tanh(x @ weights[0] + weights[1]) @ weight + bias
    assert_close(only(shohin.load(exported).run(x)), expected)
    assert list(shohin.Trainer(exported).weights()) == ["head:weight", "head:bias"]


def test_an_export_keeps_comments_and_records_a_new_classifier(tmp_path):
    path = saved(tmp_path, Model="loss=cross | # Mine", dense=f"{DENSE} | activation=softmax # too")
    names = [f"Größe #{number} " + "x" * 300 for number in range(5)]
    trainer = shohin.Trainer(path)
    trainer.fit((normal(5, 2), names))
    trainer.export(tmp_path / "my #1.ini")
    text = (tmp_path / "my #1.ini").read_text()
    assert all(part in text for part in ("# Mine\n", "softmax # too\n", "unit = 5\n"))
    assert max(map(len, text.splitlines())) < 1024
    again = shohin.Trainer(tmp_path / "my #1.ini")
    assert again.class_names == tuple(names)
    np.testing.assert_array_equal(
        again.weights()["dense:weight"], trainer.weights()["dense:weight"]
    )
    with pytest.raises(shohin.InputError, match="no longer fit"):
        trainer.export(tmp_path / "alone.bin")


def test_an_export_replaces_no_weights_but_its_own(tmp_path):
    trainer = shohin.Trainer(saved(tmp_path, [np.arange(9)], Model="loss = mse", dense=DENSE))
    for _ in range(2):
        trainer.step(normal(1, 2), normal(1, 3))
        trainer.export(tmp_path / "weights.ini")
    trainer.export(tmp_path / "alone.bin")
    assert np.fromfile(tmp_path / "weights.bin", "<f4").tolist() == list(range(9))
    assert [each.name for each in sorted(tmp_path.glob("w*.bin"))] == [
        "weights.1.bin",
        "weights.bin",
    ]
    expected = b"".join(array.tobytes() for array in trainer.weights().values())
    for name in ("weights.1.bin", "alone.bin"):
        assert (tmp_path / name).read_bytes() == expected
