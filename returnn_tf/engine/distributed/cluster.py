"""Which workers there are, by TF_CONFIG or by the variables that Slurm, MPI, horovodrun or torchrun set."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence

from returnn_tf.base import UserError

__all__ = ["Cluster", "find_cluster", "host_and_port"]

_EXAMPLE = '{"cluster": {"worker": ["host0:2222", "host1:2222"]}, "task": {"type": "worker", "index": 0}}'
_DEFAULT_PORT = 12000


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Each worker's "host:port", and which of them this process is. `job` is the scheduler's name for the run."""

    addresses: list[str]
    rank: int
    job: str = ""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < len(self.addresses):
            raise ValueError(f"there is no worker {self.rank} among {len(self.addresses)}")
        if len(set(map(host_and_port, self.addresses))) < len(self.addresses):
            raise ValueError("two workers have the same address")

    @property
    def identity(self) -> str:
        """A short name that all workers of this job agree on. It keeps jobs apart that share a machine or a folder."""
        return hashlib.sha256(json.dumps([self.addresses, self.job]).encode()).hexdigest()[:16]

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this machine, this one's included."""
        hosts = [host_and_port(address)[0] for address in self.addresses]
        return [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]

    def name(self, rank: int) -> str:
        return f"worker {rank} ({self.addresses[rank]})"


def host_and_port(address: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"\[?(.+?)\]?:(\d+)", address)) or not 0 < int(match[2]) < 2**16:
        raise ValueError(f"{address!r} is not of the form host:port")
    return match[1], int(match[2])


def find_cluster(environment: Mapping[str, str], *, is_wanted: bool, port: int = 0) -> Cluster | None:
    """None for a lone process. A scheduler's tasks may be independent runs, so they count only if `is_wanted`."""
    readers = {"TF_CONFIG": _from_tf_config}
    if is_wanted:
        readers |= {"TORCHELASTIC_RUN_ID": _from_torchrun, "OMPI_COMM_WORLD_SIZE": _from_open_mpi}
        readers |= {"HOROVOD_SIZE": _from_horovodrun}
        # srun sets PMI's variables too. And MPICH's mpiexec starts its own helpers with srun, but counts by itself.
        if "MPI_LOCALNRANKS" not in environment:
            readers |= {"SLURM_STEP_NUM_TASKS": _from_slurm}
        readers |= {"PMI_SIZE": _from_pmi}
    for variable, read in readers.items():
        if environment.get(variable, "") not in ("", "{}", "1"):
            try:
                cluster = read(environment, port)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                hint = f"TF_CONFIG should look like {_EXAMPLE}"
                raise UserError(f"cannot tell the workers: {cause}.", hint, f"the variable {variable}") from error
            return cluster if len(cluster.addresses) > 1 else None
    return None


def _from_tf_config(environment: Mapping[str, str], port: int) -> Cluster:
    given = json.loads(environment["TF_CONFIG"])
    jobs, task = given["cluster"], given["task"]
    if others := {*jobs, task["type"]} - {"chief", "worker"}:
        raise ValueError(f"jobs of the type {min(others)!r} are not supported")
    chief = jobs.get("chief", [])
    return Cluster([*chief, *jobs.get("worker", [])], int(task["index"]) + len(chief) * (task["type"] == "worker"))


def _from_open_mpi(environment: Mapping[str, str], port: int) -> Cluster:
    counts = [environment[f"OMPI_COMM_WORLD_{name}"] for name in ("SIZE", "RANK", "LOCAL_SIZE")]
    job = environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid", "")
    return _on_this_machine("Open MPI", counts, port, job)


def _from_torchrun(environment: Mapping[str, str], port: int) -> Cluster:
    counts = [environment[name] for name in ("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE")]
    job = f"{environment['TORCHELASTIC_RUN_ID']}.{environment.get('MASTER_PORT', '')}"
    return _on_this_machine("torchrun", counts, port, job)


def _from_horovodrun(environment: Mapping[str, str], port: int) -> Cluster:
    counts = [environment[f"HOROVOD_{name}"] for name in ("SIZE", "RANK", "LOCAL_SIZE")]
    return _on_this_machine("horovodrun", counts, port, environment.get("HOROVOD_GLOO_RENDEZVOUS_PORT", ""))


def _from_pmi(environment: Mapping[str, str], port: int) -> Cluster:
    """The mpiexec of MPICH and Intel MPI. It gives a job no name, so two at once need different ports."""
    counts = [environment[name] for name in ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS")]
    return _on_this_machine("mpiexec", counts, port, "")


def _on_this_machine(launcher: str, counts: Sequence[str], port: int, job: str) -> Cluster:
    """`counts` are the number of workers, this one's rank, and the number of workers on this machine."""
    size, rank, local_size = map(int, counts)
    if local_size != size:
        raise ValueError(f"{launcher} does not name the other machines, so start with srun or set TF_CONFIG")
    return Cluster([f"127.0.0.1:{(port or _DEFAULT_PORT) + index}" for index in range(size)], rank, job)


def _from_slurm(environment: Mapping[str, str], port: int) -> Cluster:
    """TensorFlow's `SlurmClusterResolver` does not serve here.

    It sorts the hosts as text but keeps Slurm's ranks, so on "n[9-10]" each task takes the other's address. It also
    refuses host lists such as "n[1-2]-ib" and "r[1-2]n[1-4]".
    """
    # Jobs that share a machine need different ports, and below those that the system hands out.
    port = port or _DEFAULT_PORT + int(environment["SLURM_JOB_ID"]) % 1000 * 16
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    hosts = zip(_expanded(environment["SLURM_STEP_NODELIST"]), counts, strict=True)
    addresses = [f"{host}:{port + index}" for host, count in hosts for index in range(count)]
    rank = sum(counts[: int(environment["SLURM_NODEID"])]) + int(environment["SLURM_LOCALID"])
    return Cluster(addresses, rank, f"{environment['SLURM_JOB_ID']}.{environment.get('SLURM_STEP_ID', '')}")


def _expanded(host_list: str) -> list[str]:
    """ "a[08-10,12],b" means a08, a09, a10, a12 and b."""

    def numbers(spans: str) -> list[str]:
        ends = [span.split("-") for span in spans.split(",")]
        return [str(n).zfill(len(each[0])) for each in ends for n in range(int(each[0]), int(each[-1]) + 1)]

    hosts = []
    for pattern in re.findall(r"(?:[^,\[]|\[.*?\])+", host_list):
        parts = [numbers(part) if odd % 2 else [part] for odd, part in enumerate(re.split(r"[\[\]]", pattern))]
        hosts += ["".join(choice) for choice in itertools.product(*parts)]
    return hosts
