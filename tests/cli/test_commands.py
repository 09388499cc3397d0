import errno
import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from PIL import Image

from shohin.cli import charts, main
from shohin.training.optimizers import SGD
from shohin.training.trainer import Trainer
from tests.training.support import blobs, write_model, write_photos

COMMAND = [sys.executable, "-m", "shohin.cli"]
X, Y = blobs()


def shohin(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_model(folder / "table.onnx")
    write_model(folder / "binary.onnx", outputs=1, last="Sigmoid")
    write_model(folder / "pictures.onnx", (3, 8, 8), outputs=10)
    write_photos(folder / "photos")
    np.savez(folder / "blobs.npz", x=X, y=Y)
    np.save(folder / "rows.npy", X.astype(np.float64))
    np.save(folder / "row.npy", X[0])
    np.save(folder / "answers.npy", np.where(Y == 0, "yes", "no"))
    (folder / "slip.py").write_text("import numpy\nnp.mean")
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(files, monkeypatch):
    monkeypatch.chdir(files)


def test_fit_and_then_run_names_the_class():
    fitted = shohin(
        "fit pictures.onnx photos -o tuned.onnx --normalize imagenet --lr 0.01 --val .25"
    )
    assert "18 samples of 3 classes (blue, green, red), with a new classifier" in fitted.stdout
    assert len(re.findall(r"Epoch \d/3: loss .*; validation loss", fitted.stdout)) == 3
    assert fitted.stderr == ""

    ran = shohin("run tuned.onnx photos/red/0.png photos/blue/1.png -o out.npz")
    assert re.fullmatch(r"photos/red/0.png: red \(.*%\)\nphotos/blue/1.png: blue .*\n", ran.stdout)
    pixels = np.asarray(Image.open("photos/red/0.png").resize((8, 8), Image.Resampling.BILINEAR))
    x = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    feed = {"input": x.transpose(2, 0, 1)[None].astype("f4")}
    (expected,) = onnxruntime.InferenceSession("tuned.onnx").run(None, feed)
    assert_allclose(np.load("out.npz")["output"][:1], expected, atol=1e-4)

    record = json.loads(shohin("run tuned.onnx photos/red/0.png --top 3 --json").stdout)
    chances = np.exp(expected[0]) / np.exp(expected).sum()
    scores = [each["score"] for each in record["classes"][0]]
    assert scores == pytest.approx(sorted(chances, reverse=True), abs=1e-4)
    assert re.search(r"Classes +blue, green, red", shohin("inspect tuned.onnx").stdout)


def test_flags_mean_what_the_trainers_arguments_mean():
    flags = (
        "--optimizer sgd --lr 0.1 --momentum 0.5 --weight-decay 0.1 --batch-size 5 --epochs 2 "
        "--train head.*,hidden.bias --schedule cosine --warmup 3 --clip-norm 0.5 --seed 4 "
        "--class-weights 1,2.5,4 --label-smoothing 0.1 --ignore-label 0"
    )
    lines = shohin(f"fit table.onnx blobs.npz -o flags.onnx --json {flags}").stdout.splitlines()
    events = [json.loads(line) for line in lines]
    kinds = [event["event"] for event in events]
    assert kinds == ["checking", "compiling", "start", *(["step"] * 9 + ["epoch"]) * 2, "done"]
    trainer = Trainer(
        "table.onnx",
        optimizer=SGD(0.1, 0.5, weight_decay=0.1),
        batch_size=5,
        train=["head.*", "hidden.bias"],
        schedule="cosine",
        warmup=3,
        clip_norm=0.5,
        seed=4,
        class_weights=[1, 2.5, 4],
        label_smoothing=0.1,
        ignore_label=0,
    )
    trainer.fit((X, Y), 2)
    trainer.export("python.onnx")
    assert Path("flags.onnx").read_bytes() == Path("python.onnx").read_bytes()


def test_two_named_classes_share_one_sigmoid():
    shohin("fit binary.onnx rows.npy --labels answers.npy --loss bce --lr 0.05 -o yes.onnx")
    lines = shohin("run yes.onnx rows.npy").stdout.splitlines()
    assert [line.split()[1] for line in lines] == np.load("answers.npy").tolist()
    record = json.loads(shohin("run yes.onnx row.npy --json").stdout)
    assert record["classes"][0][0]["score"] == record["outputs"]["output"][0][0]


@pytest.mark.parametrize(("name", "rows"), [("rows.npy", 45), ("blobs.npz", 45), ("row.npy", 1)])
def test_run_on_arrays(name, rows):
    assert "output: float32 [" in shohin(f"run table.onnx {name} -o arrays.npz").stdout
    session = onnxruntime.InferenceSession("table.onnx")
    expected = [session.run(None, {"input": row[None]})[0][0] for row in X[:rows]]
    assert_allclose(np.load("arrays.npz")["output"], expected, atol=1e-5)


def test_run_takes_the_folders_and_tables_that_fit_takes():
    singly = shohin(f"run pictures.onnx {' '.join(f'photos/red/{n}.png' for n in range(8))}")
    assert shohin("run pictures.onnx photos/red").stdout == singly.stdout
    np.savetxt("blobs.csv", np.c_[X, Y], delimiter=",", header="a,b,c,d,label")
    lines = shohin("run table.onnx blobs.csv -o table.npz --top 2").stdout.splitlines()
    session = onnxruntime.InferenceSession("table.onnx")
    expected = [session.run(None, {"input": row[None]})[0][0] for row in X]
    assert_allclose(np.load("table.npz")["output"], expected, atol=1e-5)
    assert lines[0].startswith(f"blobs.csv, line 2: class {expected[0].argmax()} (")
    np.savez("named.npz", input=X, labels=Y, input_val=X)
    assert "[45, 3]" in shohin("run table.onnx named.npz").stdout


def test_an_export_remembers_the_order_of_a_tables_columns():
    for name, order in (("straight.csv", [0, 1, 2, 3]), ("turned.csv", [2, 0, 3, 1])):
        heading = ",".join([*("abcd"[column] for column in order), "label"])
        np.savetxt(name, np.c_[X[:, order], Y], delimiter=",", header=heading, comments="")
    shohin("fit table.onnx straight.csv -o headed.onnx --epochs 1")
    shohin("run headed.onnx turned.csv -o turned.npz")
    session = onnxruntime.InferenceSession("headed.onnx")
    expected = [session.run(None, {"input": row[None]})[0][0] for row in X]
    assert_allclose(np.load("turned.npz")["output"], expected, atol=1e-5)


def test_an_export_refuses_a_table_with_other_headings():
    np.savetxt("abcd.csv", np.c_[X, Y], delimiter=",", header="a,b,c,d,label")
    np.savetxt("renamed.csv", X[:, ::-1], delimiter=",", header="d,c,b,first")
    shohin("fit table.onnx abcd.csv -o abcd.onnx --epochs 1")
    assert re.search(
        "lacks the column 'a'.*has 'first'", shohin("run abcd.onnx renamed.csv", 1).stderr
    )


def test_an_export_may_replace_the_model_but_not_a_device_and_keeps_its_format():
    write_model("own.tflite")
    warned = shohin("fit own.tflite blobs.npz -o own.tflite").stderr
    assert "own.tflite will not be TFLite" in warned
    os.mkfifo("pipe")
    assert "not an ordinary file" in shohin("fit table.onnx blobs.npz -o pipe", 1).stderr


def test_inspect():
    text = shohin("inspect table.onnx --parameters").stdout
    for part in ("input: float32 [1, 4]", "2 Gemm", "131 in 4 tensors", "head.weight    [3, 16]"):
        assert part in text
    assert json.loads(shohin("inspect table.onnx --json").stdout)["classes"] == 3


def test_a_newline_in_a_name_forges_no_line():
    model = onnx.load("table.onnx")
    model.graph.output[0].name = model.graph.node[-1].output[0] = "y\nWrote it"
    onnx.save(model, "forged.onnx")
    for line, status in (("inspect forged.onnx", 0), ("run forged.onnx row.npy", 0)):
        assert "y\\nWrote it" in shohin(line, status).output
    missing = CliRunner().invoke(main, ["run", "table.onnx", "a\nWrote it.png"])
    assert "a\\nWrote it" in missing.stderr


def test_a_failed_run_leaves_the_old_output(monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("old.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "save", fill_the_disk)
    assert "cannot write old.npz: No space" in shohin("run table.onnx row.npy -o old.npz", 1).stderr
    assert Path("old.npz").read_bytes() == b"old"
    assert not list(Path().glob(".old*"))


def test_plan_takes_fits_command_line_and_trains_nothing():
    line = "plan pictures.onnx photos -o o.onnx --epochs 2 --state state --train head"
    assert "Trains 51 parameters" in shohin(line).stdout
    assert not any(Path(name).exists() for name in ("o.onnx", "state"))
    plan = json.loads(shohin("plan pictures.onnx --json --report plan.html").stdout)
    assert plan["peak"] == sum(plan["by_kind"].values())
    assert "Time by layer" in Path("plan.html").read_text()


def test_the_report_is_one_page_and_escapes_names(tmp_path):
    photos = write_photos(tmp_path / "photos")
    (photos / "red").rename(photos / "<img src=x>")
    shohin(f"fit pictures.onnx {photos} -o r.onnx --val 0.25 --memory 64GiB --report report.html")
    page = Path("report.html").read_text()
    assert re.findall("<h2>(.*?)</h2>", page) == [
        "Learning",
        "Recall by class",
        "Confusion",
        "Memory",
        "Time by layer",
    ]
    assert "&lt;img src=x&gt;" in page
    assert "Budget, 65536.0 MiB" in page
    assert "during a step, enlarged" in page
    assert page.count(">Best epoch</text>") == 2
    assert not re.search("arena|kernel", page, re.IGNORECASE)
    assert not re.search("<img|<script|<link|http|url", page)
    assert sum(map(int, re.findall(r'\)">(\d+)</td>', page))) == 6


def test_a_confusion_matrix_loses_no_sample_and_tames_names():
    counts = {(0, 0): 3, (0, 5): 2, (0, 7): 4, (1, 0): 1}
    table = charts.matrix(counts, {0: "a" * 99 + "z", 1: "\u202eturned"})
    assert re.findall(r'\)">(\d*)</td>', table) == ["3", "", "6", "1", "", ""]
    assert ">aaaaaaaaaaa…aaaaaaaaaaz<" in table
    assert "\u202e" not in table


def test_bench_profiles_and_traces():
    result = json.loads(shohin("bench table.onnx --runs 4 --trace trace.json --json").stdout)
    assert (result["runs"], result["shapes"]) == (4, {"input": [1, 4]})
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event["args"]["operations"] for event in events) == 2 * (4 * 16 + 16 * 3)
    assert re.search(r"\d%  +Gemm", shohin("bench table.onnx --runs 4 --profile").stdout)
    write_model("free.onnx", (3, "height", "width"))
    assert "give --shape input=" in shohin("bench free.onnx", 1).stderr
    assert "[1, 3, 5, 7]" in shohin("bench free.onnx --shape 1,3,5,7 --runs 1").stdout


def test_the_demo_learns_within_its_budget():
    text = subprocess.run([*COMMAND, "demo"], check=True, capture_output=True, text=True).stdout
    before, after = map(float, re.search(r"([\d.]+)% before, ([\d.]+)% after", text).groups())
    assert before < 60 < 88 < after
    assert float(re.search(r"peak memory ([\d.]+) MiB", text)[1]) <= 64


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run absent.onnx row.npy", 1, "absent.onnx"),
        ("inspect blobs.npz", 1, "blobs.npz"),
        ("run table.onnx absent.png", 1, "absent.png: No such file"),
        ("run table.onnx table.onnx", 1, "cannot read the image table.onnx"),
        ("run pictures.onnx rows.npy", 1, "rows.npy: input 'input' takes samples of shape"),
        ("run table.onnx row.npy --normalize imagenet", 1, "--normalize is for images"),
        ("run row.npy table.onnx", 1, "put table.onnx before row.npy"),
        ("fit photos pictures.onnx -o o.onnx", 1, "put pictures.onnx before photos"),
        ("run table.onnx input=row.npy -o ./row.npy", 1, "also reads it"),
        ("fit table.onnx blobs.npz -o blobs.npz", 1, "also reads it"),
        ("fit table.onnx blobs.npz -o o.onnx --report o.onnx", 1, "also writes it"),
        ("plan table.onnx --report table.onnx", 1, "also reads it"),
        ("bench table.onnx --trace table.onnx", 1, "also reads it"),
        ("fit table.onnx absent.npz -o /proc/o.onnx", 1, "cannot write /proc/o.onnx"),
        ("fit pictures.onnx photos --labels answers.npy -o o.onnx", 1, "photos is a folder"),
        ("fit table.onnx blobs.npz -o no/such.onnx", 1, "there is no folder"),
        ("fit table.onnx blobs.npz -o o.onnx --val half", 1, "neither a fraction nor a file"),
        ("fit table.onnx blobs.npz -o o.onnx --val 20", 1, "a fraction below 1"),
        ("fit table.onnx blobs.npz -o o.onnx --optimizer sgd --lr 1e18", 1, "stopped at step"),
        ("fit table.onnx blobs.npz -o o.onnx --momentum 0.9", 2, "needs --optimizer sgd"),
        ("fit table.onnx blobs.npz -o o.onnx --shape 1,a", 2, "is not a shape"),
        ("plan table.onnx --memory 10MiB", 1, "MiB"),
        ("fit table.onnx blobs.npz -o o.onnx --class-weights even", 2, "neither balanced nor"),
        ("fit table.onnx blobs.npz -o o.onnx --loss mine.py", 1, "as in mine.py:my_loss"),
        ("fit table.onnx blobs.npz -o o.onnx --loss absent.py:f", 1, "no such file"),
        ("fit table.onnx blobs.npz -o o.onnx --loss slip.py:f", 1, "slip.py, line 2: NameError"),
        ("fit table.onnx blobs.npz -o o.onnx --loss mse,box=mse", 1, "each output once"),
        ("fit table.onnx blobs.npz -o o.onnx --features mfcc", 1, "features is for sound"),
        ("fit table.onnx blobs.npz -o o.onnx --augment flip", 1, "flip is for images"),
        ("run table.onnx --text hello", 1, "records no tokenizer"),
        ("run pictures.onnx photos/red/0.png --features mfcc", 1, "--features is for sounds"),
        ("run pictures.onnx photos/red/0.png -o mask.png", 1, "a model that was tuned on masks"),
        ("run table.onnx", 2, "or --text"),
        ("fit table.onnx blobs.npz", 2, "Missing option"),
    ],
)
def test_errors_go_to_standard_error(line, status, message):
    assert message in shohin(line, status).stderr
    assert not Path("o.onnx").exists()


def test_a_terminal_gets_a_progress_bar_that_fits_it():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 50))
    line = ["fit", "table.onnx", "blobs.npz", "-o", "bar.onnx", "--epochs", "1"]
    subprocess.run([*COMMAND, *line], stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    shown = re.sub(r"\x1b\[[?\d]*\w", "", os.read(ours, 1 << 16).decode())
    assert re.search(r"Epoch 1/1 \|.{12}\| +\d+%.*loss", shown)
    assert max(len(line) for line in shown.splitlines() if "Warning" not in line) < 50
    os.close(ours)
    os.close(theirs)


def test_a_closed_error_stream_and_a_narrow_encoding_do_no_harm():
    np.save("猫.npy", X[0])
    done = subprocess.run(
        [*COMMAND, "run", "table.onnx", "猫.npy"],
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONIOENCODING": "latin-1"},
        preexec_fn=lambda: os.close(2),
    )
    assert done.stdout.startswith(rb"\u732b.npy: output")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_same_command_resumes(tmp_path, number):
    # Far more output than a pipe holds, so the run cannot end before it is stopped.
    line = "fit table.onnx blobs.npz --batch-size 1 --epochs 20 --json"
    resumable = f"{line} -o {tmp_path}/resumed.onnx --state {tmp_path}/state"
    with subprocess.Popen(
        [*COMMAND, *resumable.split()],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        events = map(json.loads, process.stdout)
        next(event for event in events if event["event"] == "step")
        process.send_signal(number)
        last = list(events)[-1]
    assert (process.returncode, last["event"]) == (128 + number, "stopped")
    assert f'"step": {last["step"]}, "resumed_from"' in shohin(resumable).stdout
    shohin(f"{line} -o {tmp_path}/unbroken.onnx")
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "unbroken.onnx").read_bytes()
