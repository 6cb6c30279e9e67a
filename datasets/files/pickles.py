"""Read pickled data without letting the file run code."""

from __future__ import annotations

import collections
import io
import pickle
from typing import Any

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike, has_extension, read_bytes

__all__ = ["is_pickle", "read_pickle"]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        raise UserError(
            f"this pickle refers to {module}.{name}, and loading that could run code.",
            "Save it with plain dicts, lists, strings and numbers only.",
        )


def is_pickle(path: PathLike) -> bool:
    return has_extension(path, ".pkl", ".pkl.gz")


def read_pickle(path: PathLike) -> Any:
    """The dicts, lists, strings and numbers in a pickle file, which may be gzipped or come from Python 2."""
    with located(f"file {str(path)!r}"):
        try:
            return _PlainUnpickler(io.BytesIO(read_bytes(path)), encoding="utf-8").load()
        except UserError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UserError(f"this is not a whole pickle file: {error}.") from error
