"""The examples learn, and the benchmark that needs a GPU at least runs."""

import re

from support import ROOT, run_python, torchrun

CHAR_MODEL, CLASSIFIER = ROOT / "examples" / "char_model.py", ROOT / "examples" / "classifier.py"
SENTENCE = "循环网络一次读一个字，把需要的东西记在状态里。\n"


def losses(printed):
    return [float(number) for number in re.search(r"steps (\d+) to \d+: loss (\S+) -> (\S+),", printed).groups()]


def test_char_model_learns_chinese_resumes_under_torchrun_and_samples(tmp_path):
    (tmp_path / "text.txt").write_text(SENTENCE * 100, encoding="utf-8-sig", newline="\r\n")
    arguments = [
        CHAR_MODEL,
        tmp_path / "text.txt",
        "--out",
        tmp_path / "run",
        "--device=cpu",
        "--width=48",
        "--window=12",
    ]
    first, start, end = losses(run_python(*arguments, "--steps=60", "--sample=1"))
    assert first == 0 and start > 2.5 and end < 1

    printed = torchrun(*arguments, "--steps=60", "--prompt=循环", "--sample=80")
    first, start, end = losses(printed)
    assert first == 60 and start < 1.5 and end < 0.1
    assert SENTENCE in printed


def test_classifier_reproduces_the_published_result(tmp_path):
    printed = run_python(CLASSIFIER, "--plot", tmp_path / "accuracy.png")
    accuracy = {name: float(value) for name, value in re.findall(r"(.*): ([\d.]+)%", printed)}
    assert 45 < accuracy.pop("last 5") < 55
    assert len(accuracy) == 4 and min(accuracy.values()) > 99
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_the_gpu_benchmark_runs(tmp_path):
    printed = run_python(
        ROOT / "benchmarks" / "gpu.py", "builtin", "--smoke", "--seconds=0", "--plot", tmp_path / "p.png"
    )
    assert "Training: geometric mean" in printed and (tmp_path / "p.png").exists()
