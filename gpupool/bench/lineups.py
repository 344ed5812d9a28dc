"""Who races whom, given what is installed."""

from dataclasses import dataclass
from importlib.util import find_spec

from gpupool.bench.contestants import ndimage, ours
from gpupool.bench.contestants.base import Contestant

Entrant = type[Contestant]


@dataclass(frozen=True)
class Lineup:
    """gpupool through one interface, and the peers that start from the same kind of data."""

    interface: str
    ours: Entrant
    peers: list[Entrant]


def has_torch(on_gpu: bool) -> bool:
    """Whether PyTorch is installed, and can run where gpupool does."""
    if not find_spec("torch"):
        return False
    import torch

    return not on_gpu or torch.cuda.is_available()


def standard(on_gpu: bool) -> Lineup:
    """Data that is already in place, and every peer that is installed."""
    peers: list[Entrant] = []
    if has_torch(on_gpu):
        from gpupool.bench.contestants import pytorch

        peers += [pytorch.Torch, pytorch.TorchCompile] if on_gpu else [pytorch.Torch]
    if not on_gpu:
        optional = {"scipy": ndimage.Scipy, "skimage": ndimage.ScikitImage}
        return Lineup("host", ours.Gpupool, peers + [peer for module, peer in optional.items() if find_spec(module)])
    if find_spec("jax"):
        from gpupool.bench.contestants import xla

        peers += [xla.Jax] if xla.has_gpu() else []
    return Lineup("cupy", ours.GpupoolOnCupy, [*peers, ndimage.Cupy])


def interfaces(on_gpu: bool) -> list[Lineup]:
    """Each interface that can run here, beside PyTorch with the same copies and scheduling."""
    lineups = {"cupy": Lineup("cupy", ours.GpupoolOnCupy, []), "host": Lineup("host", ours.Gpupool, [])}
    lineups["dask"] = Lineup("dask", ours.GpupoolOnDask, [])
    if has_torch(on_gpu):
        from gpupool.bench.contestants import pytorch

        lineups["cupy"].peers.append(pytorch.Torch)
        lineups["host"].peers.append(pytorch.TorchOnHost)
        lineups["dask"].peers.append(pytorch.TorchOnDask)
        lineups["torch"] = Lineup("torch", pytorch.GpupoolOnTorch, [pytorch.Torch])
    missing = {"cupy": not on_gpu, "dask": not find_spec("dask")}
    return [lineup for name, lineup in lineups.items() if not missing.get(name)]


def reference(on_gpu: bool) -> Entrant:
    """Who gives the right answers."""
    if not has_torch(on_gpu):
        return ours.NumpyInFloat64
    from gpupool.bench.contestants import pytorch

    return pytorch.TorchInFloat64
