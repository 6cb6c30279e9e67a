import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from returnn_tf.cli.tools import dump_dataset, hdf_dump, word_error_rate
from returnn_tf.datasets import HDFDataset, HDFWriter, init_dataset
from returnn_tf.datasets.files.lists import read_seq_lens, read_seq_list

FRAMES = [[[1.0, 10.0], [2.0, 20.0]], [[3.0, 60.0]], [[6.0, 10.0]]]
TASK = "{'class': 'CopyTaskDataset', 'nsymbols': 9, 'minlen': 1, 'maxlen': 4, 'num_seqs': 5}"


@pytest.fixture
def corpus(tmp_path):
    sequences = [{"data": frames, "classes": [1, 0], "raw": "a b c"} for frames in FRAMES]
    with HDFWriter(tmp_path / "x.hdf", labels={"classes": ["no", "yes"]}) as writer:
        for number, data in enumerate(sequences):
            writer.add(f"x-{number}", data)
    return str(tmp_path / "x.hdf")


def contents(dataset):
    dataset.init_seq_order(1)
    return [(seq.seq_tag, {key: data.tolist() for key, data in seq.features.items()}) for seq in dataset.sequences()]


def test_the_hdf_dump_script_writes_a_range(tmp_path):
    script = Path(__file__).parents[2] / "tools/hdf_dump.py"
    subprocess.run([sys.executable, script, TASK, tmp_path / "out.hdf", "--start_seq=1", "--end_seq=3"], check=True)
    written = HDFDataset(tmp_path / "out.hdf")
    assert contents(written) == contents(init_dataset(eval(TASK)))[1:4]
    assert written.num_outputs == {"data": (9, 1), "classes": (9, 1)}


def test_a_failed_hdf_dump_leaves_no_file(tmp_path, capsys):
    (tmp_path / "text").write_text("a\nb")
    vocab = {"labels": ["a"], "unknown_label": None}
    spec = {"class": "LmDataset", "corpus_file": str(tmp_path / "text"), "orth_vocab": vocab}
    assert hdf_dump.main([repr(spec), str(tmp_path / "out.hdf")]) == 2
    assert "line 2, sequence 'line-1'" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["text"]
    vocab["labels"].append("b")
    assert hdf_dump.main([repr(spec), str(tmp_path / "out.hdf")]) == 0
    assert HDFDataset(tmp_path / "out.hdf").labels == {"classes": ["a", "b"]}


def test_dump_shows_labels_and_lengths(corpus, capsys):
    assert dump_dataset.main([corpus, "--seqtags", "x-2"]) == 0
    shown = capsys.readouterr().out
    assert "seq 0 tag: x-2\n" in shown and "seq 0 classes: [1 0] ('yes no')\n" in shown
    assert "lengths of 'classes' in 1 sequences: mean 2." in shown
    assert dump_dataset.main([corpus, "--get_num_seqs"]) == 0
    assert capsys.readouterr().out == "num_seqs: 3\n"
    assert dump_dataset.main([corpus, "--key", "clases"]) == 2
    assert "Did you mean 'classes'" in capsys.readouterr().err


def test_dumped_files_can_be_read_again(corpus, tmp_path):
    prefix = f"{tmp_path}/out."
    for kind in ("numpy", "dump_tag", "dump_seq_len"):
        stats = ["--dump_stats", f"{prefix}stats"] if kind == "numpy" else []
        assert dump_dataset.main([corpus, "--type", kind, "--dump_prefix", prefix, *stats]) == 0
    np.testing.assert_allclose(np.loadtxt(f"{prefix}stats.mean.txt"), np.concatenate(FRAMES).mean(axis=0))
    np.testing.assert_allclose(np.loadtxt(f"{prefix}stats.std_dev.txt"), np.concatenate(FRAMES).std(axis=0))
    assert read_seq_list(f"{prefix}seq-tags.txt") == ["x-0", "x-1", "x-2"]
    assert read_seq_lens(f"{prefix}seq-lens.txt") == {"x-0": 2, "x-1": 1, "x-2": 1}
    dumped = init_dataset({"class": "NumpyDumpDataset", "prefix": prefix, "num_inputs": 2, "num_outputs": 2})
    assert [data for _, data in contents(dumped)] == [{"data": frames, "classes": [1, 0]} for frames in FRAMES]


def test_plots_go_to_files_without_a_display(corpus, tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    assert dump_dataset.main([corpus, "--type=plot", "--endseq=0", f"--dump_prefix={tmp_path}/"]) == 0
    assert (tmp_path / "0.data.png").read_bytes().startswith(b"\x89PNG")


def test_word_error_rate(corpus, tmp_path, capsys):
    (hyps := tmp_path / "hyps").write_text(repr({"x-0": [(-1.0, "a c"), (-2.0, "a b c")], "x-1": "a b c", "x-2": "x"}))
    (refs := tmp_path / "refs").write_text(repr({"x-0": "a b c", "x-1": "b c"}))
    (config := tmp_path / "config").write_text(f"dev = {corpus!r}\nsearch_data = 'dev'")
    for source, expected in (
        (f"--refs={refs}", "40.00"),
        (f"--dataset={corpus}", "44.44"),
        (f"--config={config}", "44.44"),
    ):
        assert word_error_rate.main([f"--hyps={hyps}", source, f"--out={tmp_path}/wer", "--overwrite"]) == 0
        assert (tmp_path / "wer").read_text() == f"{expected}\n"
    assert word_error_rate.main([f"--hyps={hyps}", f"--refs={refs}", "--expect_full"]) == 2
    assert word_error_rate.main([f"--hyps={refs}", f"--refs={hyps}"]) == 2
    assert "no hypothesis for 1 of 3 sequences: 'x-2'" in capsys.readouterr().err
