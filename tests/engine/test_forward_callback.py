import numpy as np

CALLBACK = """
import numpy as np
network["labels"] = {"class": "reduce", "from": "output", "mode": "argmax", "axis": "F", "is_output_layer": True}

class forward_callback:
    def init(self, *, model):
        self.seen = {}

    def process_seq(self, *, seq_tag, outputs):
        self.seen |= {f"{seq_tag} {name}": outputs[name].raw_tensor for name in outputs}

    def finish(self):
        np.savez("seen.npz", **self.seen)
"""


def test_a_layer_dict_hands_its_output_layers_to_the_callback(experiment):
    experiment.run()
    experiment.run(CALLBACK, "--task", "forward", "++forward_data", "dev")
    seen = np.load("seen.npz")
    assert len(seen) == 6
    for tag, sequence in experiment.data["dev"].items():
        wanted = experiment.posteriors("model.001", sequence["data"])
        np.testing.assert_allclose(seen[f"{tag} output"], wanted, atol=1e-6)
        np.testing.assert_array_equal(seen[f"{tag} labels"], wanted.argmax(-1))
