"""rf's names for pretrained models. Those are written with rf, so `returnn_tf.pretrained` is imported late."""

from __future__ import annotations

from pathlib import Path

from returnn_tf.base.files import PathLike
from returnn_tf.frontend.modules import TransformerDecoder
from returnn_tf.tensor import Dim

__all__ = ["llama_folder", "load_llama"]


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
