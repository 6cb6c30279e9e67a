"""N-gram models: their files, and their scores in a search."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from nets import Net, sequences

from returnn_tf.base import UserError
from returnn_tf.layers.search.ngram_models import ArpaModel, KenLmModel
from returnn_tf.tensor.host import user_errors_restored

CASES = runpy.run_path(str(Path(__file__).with_name("cases_ngrams.py")))
LM, ARPA = CASES["LM"], Path(CASES["LM"]["lm_file"]).read_text()


def score(model, text):
    state, total = model.start, 0
    for word in text.split():
        gain, state = model.advance(state, word)
        total += gain
    return total


@pytest.mark.parametrize("reader", [ArpaModel, KenLmModel])
def test_scores_back_off(reader):
    if reader is KenLmModel:
        pytest.importorskip("kenlm")
    wanted = -0.15 - 0.05 + (-0.45 - 0.2 - 2.0) + (-0.1 - 0.4) - 0.6
    assert score(reader(LM["lm_file"]), "ab b other b </s>") == pytest.approx(wanted * np.log(10))


def test_a_file_from_another_system_reads_the_same(tmp_path):
    (tmp_path / "lm").write_bytes(b"\xef\xbb\xbf" + ARPA.strip().replace("\n", "\r\n").encode())
    assert score(ArpaModel(tmp_path / "lm"), "ab b </s>") == score(ArpaModel(LM["lm_file"]), "ab b </s>")


@pytest.mark.parametrize(
    ("text", "message"), [(ARPA[:-6], "no complete ARPA file"), (ARPA.replace("-0.6\tb ", "-0.6\t"), "line 16")]
)
def test_a_damaged_file_is_refused(tmp_path, text, message):
    (tmp_path / "lm").write_text(text)
    with pytest.raises(UserError, match=message):
        ArpaModel(tmp_path / "lm")


def test_a_missing_file_matters_only_when_scores_are_needed():
    net = Net({"output": {**LM, "from": "data:frames", "lm_file": lambda: "no.arpa"}})
    with (
        pytest.raises(UserError, match=r"layer 'output' \(kenlm\):\s+the file 'no.arpa' does not"),
        user_errors_restored(),
    ):
        net(sequences())


def test_each_hypothesis_has_its_own_history():
    unit = {
        "lm": {**LM, "from": "prev:output", "dense_output": True, "input_step_offset": 1, "n_out": 3},
        "output": {"class": "choice", "from": "lm", "target": "classes", "beam_size": 4, "input_type": "log_prob"}
        | {"initial_output": 0, "length_normalization": False},
    }
    result = Net({"output": {"class": "rec", "from": "data", "unit": unit}}, search=True)(sequences([4]))
    for labels, found in zip(result.output[0], result.scores["output"][0], strict=True):
        gains = CASES["next_gains"]([0, *labels[:-1]], 1)
        assert found == pytest.approx(gains[np.arange(4), labels].sum(), abs=1e-4)


CMU_PREAMBLE = (
    "Beginning of data mark: \\data\\\nngram 1=nr\n\n\\1-grams:\np_1 wd_1 bo_wt_1\n\nend of data mark: \\end\\\n"
)


@pytest.mark.parametrize(
    "text",
    [
        ARPA.replace("<unk>", "<UNK>"),
        "\n" + ARPA.replace("-99\t", "-inf\t"),
        ARPA.replace("-99\t", "-1.#INF\t"),
        "# Input file: text\n" + ARPA.replace("-99\t", "0\t"),
        ARPA.replace("ngram ", "ngram  ").replace("=", "=      "),
        CMU_PREAMBLE + ARPA.replace("\t", " "),
        ARPA.replace("<s>", "!ENTER").replace("<unk>", "!!UNK"),
        ARPA.replace("\\end", "\\4-grams:\n\n\\end").replace("\n", "\r"),
    ],
    ids=["capitals", "srilm", "windows", "kenlm", "irstlm", "cmu", "htk", "empty-order"],
)
def test_files_of_other_toolkits(tmp_path, text):
    (tmp_path / "lm").write_text(text)
    wanted = -0.15 - 0.05 + (-0.45 - 0.2 - 2.0) + (-0.1 - 0.4) - 0.6
    assert score(ArpaModel(tmp_path / "lm"), "ab b other b </s>") == pytest.approx(wanted * np.log(10))


def test_the_intermediate_format_of_irstlm_is_refused(tmp_path):
    (tmp_path / "lm").write_text("iARPA\n" + ARPA)
    with pytest.raises(UserError, match="compile-lm"):
        ArpaModel(tmp_path / "lm")
