"""The examples of the manual work, its links lead somewhere, and its generated pages are current."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import write_reference
from audio_files import encoded, encoded_by_ffmpeg, signal, write_files
from nets import Net, assert_close, sequences
from rasr_models import cheap_checks

from returnn_tf import native_ops
from returnn_tf.cli import main
from returnn_tf.cli.tools import TOOLS
from returnn_tf.network.spec import LAYERS, LOSSES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def net_of(text):
    names = {}
    exec(text, names)
    return Net(names["network"], extern_data=names["extern_data"])


CONFIG_PAGES = ["README.md", "docs/guide/layers.md", "docs/guide/loops.md", "docs/guide/losses.md"]
CONFIGS = [block for page in CONFIG_PAGES for block in blocks(page) if "network = " in block]


@pytest.mark.parametrize("text", CONFIGS, ids=range(len(CONFIGS)))
def test_config_builds(text):
    assert net_of(text).params


def run_commands(text):
    for command in text.splitlines():
        words = shlex.split(command, comments=True)[1:]
        assert main(words if words[0] in TOOLS else [*words, "++num_epochs", "1"]) == 0, command


def kaldi_folders():
    """Mixed rates and channels, and a recording that is longer than any clip."""
    files = {"talk.mp3": encoded_by_ffmpeg(np.tile(signal(4000) * np.hanning(4000), 8), "mp3", "mp3")}
    files |= {"0.wav": encoded(signal(4000)), "1.flac": encoded(np.stack([signal(9000)] * 2, 1), "FLAC", rate=22050)}
    for part in ("train", "dev", "test"):
        files |= {f"data/{part}/wav.scp": "utt0 0.wav\nutt1 1.flac\n", f"data/{part}/text": "utt0 a b\nutt1 b\n"}
    return files


@pytest.mark.slow
def test_first_speech_model(tmp_path, monkeypatch, capsys):
    page = "docs/guide/first-model.md"
    monkeypatch.chdir(write_files(tmp_path, kaldi_folders() | {"speech.config": blocks(page)[0]}))
    run_commands("".join(blocks(page, "sh")[:2]))
    assert (tmp_path / "speech/saved/saved_model.pb").exists() and (tmp_path / "talk.srt").exists()
    assert [each["id"] for each in json.loads((tmp_path / "test.json").read_text())] == ["utt0", "utt1"]
    assert "WER" in capsys.readouterr().out


@pytest.mark.slow
def test_the_model_of_the_readme_gives_a_transcript(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_files(tmp_path, kaldi_folders() | {"my.config": blocks("README.md")[1]}))
    _, train, transcribe, _ = blocks("README.md", "sh")[1].splitlines()
    run_commands(train)
    capsys.readouterr()
    run_commands(transcribe)
    assert capsys.readouterr().out.count("\n") == 1


@pytest.mark.slow
def test_first_language_model(tmp_path, monkeypatch):
    files = {"lm.config": blocks("docs/guide/first-model.md")[1], "words.txt": "</s>\n<unk>\na\nb\n"}
    monkeypatch.chdir(write_files(tmp_path, files | dict.fromkeys(["train.txt", "dev.txt"], "a b\nb a c\n")))
    run_commands(blocks("docs/guide/first-model.md", "sh")[2])
    assert (tmp_path / "lm/saved/saved_model.pb").exists()


@pytest.mark.slow
def test_language_model_for_rasr(tmp_path, monkeypatch):
    files = {"lm.config": blocks("docs/guide/rasr.md")[0], "words.txt": "</s>\n<unk>\na\nb\n"}
    monkeypatch.chdir(write_files(tmp_path, files | dict.fromkeys(["train.txt", "dev.txt"], "a b\nb a c\n")))
    [commands] = [block for block in blocks("docs/guide/rasr.md", "sh") if "lm.config" in block]
    with cheap_checks(monkeypatch):
        for command in commands.splitlines():
            assert main(shlex.split(command)[1:]) == 0, command
    assert "state-manager.type = transformer" in (tmp_path / "lm/onnx/rasr/lm.config").read_text()
    assert "state-lengths" in (tmp_path / "lm/graph.meta.config").read_text()


@pytest.mark.parametrize(("page", "index"), [("transducers", 0), ("transducers", 1), ("fusion", 0)])
def test_configs_for_transducers_and_fusion_build(page, index, tmp_path, monkeypatch):
    files = {"my.config": blocks(f"docs/guide/{page}.md")[index], "words.txt": "</s>\n<unk>\na\nb\n"}
    monkeypatch.chdir(write_files(tmp_path, files))
    assert main(["summary", "my.config"]) == 0


def test_own_layer_and_loss(monkeypatch):
    for registry in (LAYERS, LOSSES):
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    (pool, regression), batch = map(net_of, blocks("docs/internals/extending.md")), sequences()
    weights = [np.exp(each["data"] @ pool.params["output/query"]) for each in batch]
    assert_close(pool(batch, 9).output, [w @ each["data"] / w.sum() for w, each in zip(weights, batch, strict=True)])
    x, params = np.concatenate([each["data"] for each in batch]), regression.params
    expected = np.log(np.cosh((x @ params["output/W"] + params["output/b"] - x) / 2)).sum()
    assert regression(batch, 9).objective == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not native_ops.library_path(), reason="there is no compiler")
def test_own_native_op(tmp_path):
    (tmp_path / "count.cc").write_text(*blocks("docs/internals/extending.md", "cpp"))
    native = ROOT / "native_ops"
    sources = [
        tmp_path / "count.cc",
        *(native / name for name in ("tf/op.cc", "tf/c_api.cc", "kernels/runtime/errors.cc")),
    ]
    flags = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{native}"]
    subprocess.run(["c++", *flags, *sources, "-ldl", "-o", tmp_path / "count.so"], check=True)
    count = tf.load_op_library(str(tmp_path / "count.so")).returnn_count([[1, 2, 1], [3, 3, 3]], 1)
    assert count.numpy().tolist() == [2, 0]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Those of its headings, as a code host makes them."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_source_paths_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:returnn_tf|layers|datasets|native_ops|tests|tools)/[\w./-]*(?:/|\.\w+))`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_each_page_is_in_the_readme_and_in_the_site():
    readme, navigation = (ROOT / "README.md").read_text(), (ROOT / "mkdocs.yml").read_text()
    pages = [page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"(docs/{page})" not in readme or f" {page}" not in navigation] == []


@pytest.mark.parametrize("name", write_reference.PAGES)
def test_generated_page_is_current(name):
    is_current = (write_reference.FOLDER / name).read_text() == write_reference.PAGES[name]()
    assert is_current, "run `make reference`"
