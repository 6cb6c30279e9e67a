"""rf's names for pretrained models. Those are written with rf, so `returnn_tf.pretrained` is imported late."""

from __future__ import annotations

from pathlib import Path

from returnn_tf.base.files import PathLike
from returnn_tf.frontend.module import Module
from returnn_tf.frontend.modules import TransformerDecoder
from returnn_tf.tensor import Dim

__all__ = ["llama_folder", "load_llama", "load_wav2vec2", "load_whisper"]


def llama_folder(model: PathLike) -> Path:
    """The folder with a Llama model's files, such as its tokenizer.

    Args:
        model: A folder, which is returned, or a name on the Hugging Face Hub, whose files are fetched once.

    Example:
        >>> rf.llama_folder("HuggingFaceTB/SmolLM2-135M-Instruct").joinpath("config.json").exists()
        True
    """
    from returnn_tf import pretrained

    return pretrained.model_folder(model)


def load_llama(model: PathLike, *, vocab_dim: Dim | None = None) -> TransformerDecoder:
    """A Llama language model of Hugging Face as a `TransformerDecoder`, without dropout.

    Its weights are the initial values of the parameters. They are read from the safetensors files when they are needed.

    Args:
        model: A folder, or a name on the Hugging Face Hub.
        vocab_dim: The dim of the labels, if it exists already, as in `extern_data`.

    Example:
        >>> decoder = rf.load_llama("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> time = rf.Dim(3, name="time")
        >>> prompt = rf.convert_to_tensor([1, 2, 3], dims=[time], sparse_dim=decoder.vocab_dim)
        >>> logits, state = decoder(prompt, spatial_dim=time, state=decoder.default_initial_state(batch_dims=[]))
        >>> logits.dims_set == {time, decoder.vocab_dim}
        True
    """
    from returnn_tf import pretrained

    return pretrained.load_llama(model, vocab_dim=vocab_dim)


def load_wav2vec2(
    model: PathLike,
    *,
    new_head: Dim | None = None,
    train_convolutions: bool = False,
    frozen_blocks: int = 0,
    dropout: float = 0.1,
    time_mask_share: float = 0.05,
    time_mask_frames: int = 10,
) -> Module:
    """A wav2vec 2.0 model of Hugging Face. Its weights are the initial values of the parameters.

    `module(samples, in_spatial_dim=time)` gives the logits for CTC and the dim of their frames, and `module.encode`
    the encoder's output in their place. The module has the attributes `sample_rate`, `model_dim` and, with a head,
    `vocab_dim` and `blank_index`. With the head of its files it also has their `vocab`.

    Args:
        model: A folder, or a name on the Hugging Face Hub.
        new_head: The dim of the labels for a new, random head, which gets the blank as one more output at the end.
            By default the model has the head of its files, or none.
        train_convolutions: Whether training also changes the convolutions over the samples.
        frozen_blocks: Training leaves this many of the lowest blocks as they are, and all that comes before them.
        dropout: In training, the rate on the attention weights, on each part's output, and around the blocks.
        time_mask_share: In training, about this share of the frames is masked in front of the blocks.
        time_mask_frames: The length of each masked stretch.

    Example:
        >>> model = rf.load_wav2vec2("facebook/wav2vec2-base-960h")
        >>> time = rf.Dim(800, name="time")
        >>> logits, frames = model(rf.random_normal([time]), in_spatial_dim=time)
        >>> logits.dims_set == {frames, model.vocab_dim}
        True
    """
    from returnn_tf import pretrained

    return pretrained.load_wav2vec2(
        model,
        new_head=new_head,
        train_convolutions=train_convolutions,
        frozen_blocks=frozen_blocks,
        dropout=dropout,
        time_mask_share=time_mask_share,
        time_mask_frames=time_mask_frames,
    )


def load_whisper(model: PathLike, *, dropout: float = 0.0) -> Module:
    """A Whisper model of Hugging Face as a module, with its features and its tokenizer.

    Its weights are the initial values of the parameters. A call with samples and tokens gives the logits.
    `loss(samples, text)` and `search(samples)` add the special tokens that the config keys `whisper_*` ask for.
    `extern_data` and `forward_step` serve as those keys of a config, and `audio_options` and `tokenizer` as a dataset's
    `audio` and `targets`.

    Args:
        model: A folder, or a name on the Hugging Face Hub.
        dropout: In training, the dropout rate of the input of the blocks, and after each of their parts.

    Example:
        >>> whisper = rf.load_whisper("openai/whisper-tiny")
        >>> whisper.sample_rate, whisper.tokenizer.get_seq_words(whisper.tokenizer.get_seq("Hello, world."))
        (16000, 'Hello, world.')
    """
    from returnn_tf import pretrained

    return pretrained.load_whisper(model, dropout=dropout)
