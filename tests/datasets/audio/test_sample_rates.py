"""Each clip lasts a second, so the number of its raw samples is the rate that it was given."""

import numpy as np
import pytest
from audio_files import RAW, encoded, write_files

from returnn_tf.base import UserError
from returnn_tf.datasets import init_dataset


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 200 * np.arange(rate) / rate)


@pytest.fixture
def corpus(tmp_path):
    def make(*rates, **audio):
        folder = tmp_path / "-".join(map(str, rates))
        write_files(folder, {f"{number}.wav": encoded(tone(rate), rate=rate) for number, rate in enumerate(rates)})
        return {"class": "AudioFileDataset", "path": str(folder), "audio": RAW | audio}

    return make


def rates_of(spec):
    dataset, rates = init_dataset(spec), set()
    for epoch in (1, 2):
        dataset.init_seq_order(epoch)
        for seq in dataset.sequences():
            rates.add(len(samples := seq.features["data"][:, 0]))
            np.testing.assert_allclose(samples[300:-300], tone(len(samples))[300:-300], atol=1e-3)
    dataset.finish_epoch(free_resources=True)
    return rates


def test_a_corpus_takes_the_stated_rate_or_else_the_most_common_or_else_the_lowest(corpus):
    assert rates_of(corpus(4000, 8000, 8000, sample_rate=6e3)) == {6000}
    assert rates_of(corpus(4000, 8000, 8000) | {"seq_ordering": "random", "partition_epoch": 3}) == {8000}
    assert rates_of(corpus(8000, 4000)) == {4000}


def test_wrapped_corpora_share_one_rate(corpus):
    both = {"class": "ConcatDataset", "datasets": [corpus(4000), corpus(8000, 8000)]}
    assert rates_of(both) == {8000}
    assert rates_of(both | {"datasets": [corpus(4000), corpus(8000, sample_rate=6000)]}) == {6000}
    in_workers = {"class": "MultiProcDataset", "dataset": corpus(4000), "num_workers": 1, "buffer_size": 1}
    assert rates_of(both | {"datasets": [in_workers, corpus(8000, 8000)]}) == {8000}


def test_the_rate_stays_when_each_epoch_has_other_files(corpus):
    files = [f"{corpus(rate)['path']}/0.wav" for rate in (8000, 4000)]
    spec = {"class": "DistributeFilesDataset", "files": files, "partition_epoch": 2}
    assert rates_of(spec | {"get_sub_epoch_dataset": lambda names: corpus() | {"path": names[0][:-6]}}) == {8000}


def test_several_stated_rates_leave_no_choice_open(corpus):
    stated = [corpus(4000, sample_rate=4000), corpus(8000, sample_rate=8000)]
    assert rates_of({"class": "ConcatDataset", "datasets": stated}) == {4000, 8000}
    with pytest.raises(UserError, match="has audio at 4000 and 8000 Hz"):
        rates_of({"class": "ConcatDataset", "datasets": [*stated, corpus(6000)]})


def test_channels_are_mixed_down_unless_a_function_does_it(tmp_path):
    write_files(tmp_path, {"x.wav": encoded(np.stack([1.5 * tone(8000), 0.5 * tone(8000)], axis=1))})
    for audio in [{}, {"num_channels": None, "pre_process": lambda audio, **_: audio}]:
        assert rates_of({"class": "AudioFileDataset", "path": tmp_path, "audio": RAW | audio}) == {8000}
    right = RAW | {"pre_process": lambda audio, **_: 2 * audio[:, 1]}
    assert rates_of({"class": "AudioFileDataset", "path": tmp_path, "audio": right}) == {8000}
