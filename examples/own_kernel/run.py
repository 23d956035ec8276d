"""Builds a kernel of your own, which sums bags of rows straight from a sharded table.

torchrun --standalone --nproc-per-node 2 examples/own_kernel/run.py

It needs CMake and a C++ compiler, and nvcc on a GPU.
"""

import ctypes
import subprocess
import tempfile
from ctypes import c_int64, c_void_p
from pathlib import Path

import torch

import wholestore as ws


def build(on_a_gpu: bool) -> ctypes.CDLL:
    options = [f"-Dwholestore_ROOT={Path(ws.get_include()).parent}", f"-DON_A_GPU={on_a_gpu}"]
    with tempfile.TemporaryDirectory() as folder:
        configure = ["-S", str(Path(__file__).parent), "-B", folder, "-DCMAKE_BUILD_TYPE=Release"]
        for arguments in ([*configure, *options], ["--build", folder]):
            subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
        library = ctypes.CDLL(f"{folder}/libbag_sum.so")
    library.bag_sum.argtypes = [c_void_p, c_void_p, c_int64, c_void_p, c_int64, c_void_p]
    return library


def bag_sum(library: ctypes.CDLL, table: ws.WholeTensor, bags: torch.Tensor) -> torch.Tensor:
    """`table` is float32 and `bags` a contiguous int64 matrix on the communicator's device."""
    view = ws.TableView(table)
    out = torch.empty(len(bags), table.shape[1], device=bags.device)
    stream = torch.cuda.current_stream().cuda_stream if bags.is_cuda else None
    arguments = bags.data_ptr(), bags.shape[1], out.data_ptr(), out.numel(), stream
    if error := library.bag_sum(view.address, *arguments):
        raise RuntimeError(f"the launch failed with CUDA error {error}")
    return out


def main(comm: ws.Communicator) -> None:
    library = build(comm.device.type == "cuda")
    full = torch.randn(10_000, 32, generator=torch.Generator().manual_seed(0))
    table = ws.from_tensor(comm, full, memory_type="chunked", memory_location=comm.device.type)
    bags = torch.randint(len(full), (256, 10))
    sums = bag_sum(library, table, bags.to(comm.device))
    torch.testing.assert_close(sums.cpu(), full[bags].sum(1))
    print(f"rank {comm.rank}: {len(bags)} sums equal torch's")


if __name__ == "__main__":
    with ws.init() as world:
        main(world)
