"""What a graph is compiled for."""

from __future__ import annotations

import dataclasses

from returnn_tf.base import UserError
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.networks import default_outputs
from returnn_tf.export.stepping.units import independent_of
from returnn_tf.network import SEARCH, Graph, Mode

__all__ = ["GraphOptions"]


@dataclasses.dataclass(frozen=True)
class GraphOptions:
    """The flags of compile_tf_graph.py (docs/guide/rasr.md). A `train` of None is decided by a placeholder."""

    epoch: int | None = None
    train: bool | None = False
    losses: bool = False
    search: bool = False
    for_cpu: bool = True
    summaries_name: str | None = None
    decoder: str | None = None
    update_i: bool = False

    def __post_init__(self) -> None:
        clashing = {"--train": self.train is not False, "--eval": self.losses, "--search": self.search}
        if self.decoder and (given := [flag for flag, is_set in clashing.items() if is_set]):
            raise UserError(f"--rec_step_by_step does not go with {given[0]}.", "Its caller does the search.")
        if self.update_i and not self.decoder:
            raise UserError("--update_i_in_graph needs --rec_step_by_step.")

    def resolve(self, model: ModelRuntime) -> Graph:
        """All layers that are outputs or have a loss. With a decoder, that and its side outputs."""
        if self.decoder:
            return model.resolve(SEARCH, [self.decoder, *self.side_outputs(model)])
        mode = Mode(losses=self.losses, search=self.search)
        return model.resolve(mode, None if self.losses else default_outputs(model.config))

    def side_outputs(self, model: ModelRuntime) -> list[str]:
        """Named layers, such as a CTC layer, that need neither the decoder nor any data that it does not."""
        decoder = model.resolve(SEARCH, [str(self.decoder)])
        if self.decoder not in decoder.refs:
            return []
        try:
            whole = model.resolve(SEARCH)
        except UserError:  # in layers that the decoder does not need
            return []
        unread = {f"data:{key}" for key in whole.data_keys if key not in decoder.data_keys}
        free = independent_of([node for node in whole.order if node.path in {self.decoder, *unread}], whole.order)
        return [name for name, ref in whole.refs.items() if ref.node in free]
