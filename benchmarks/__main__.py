import argparse
import importlib
import multiprocessing
import resource
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.measure import Scale

# Each benchmark's name, and its module.
ON_THE_CPU = {
    "gather": "table.gather",
    "rows": "table.rows",
    "shared_writes": "table.shared_writes",
    "keyed": "table.keyed",
    "search": "table.search",
    "two_ranks": "exchange.two_ranks",
    "small": "exchange.small",
    "training": "nn.training",
    "host_time": "nn.host_time",
    "growth": "nn.growth",
    "keyed_sets": "nn.keyed_sets",
    "pooled": "nn.pooled",
    "sets": "nn.sets",
    "files": "persist.files",
    "saves": "persist.saves",
    "fresh": "persist.fresh",
    "sampling": "sampling.samplers",
    "typed": "sampling.typed",
    "collective": "sampling.collective",
    "train": "apps.train",
    "examples": "sampling.examples",
    "graphs": "graph.graphs",
    "prefetch": "loading.prefetch",
    "epochs": "loading.growth",
    "hit_rates": "table.hit_rates",
    "quantized": "table.quantized",
    "disk": "table.disk",
    "disk_training": "table.disk_training",
    "disk_capped": "table.disk_capped",
    "train_from_disk": "apps.from_disk",
    "quantized_accuracy": "apps.quantized",
    "ngram_table": "integrations.ngram_table",
    "links": "exchange.links",
    "whole_tables": "exchange.whole_tables",
    "model": "exchange.model",
    "balance": "loading.balance",
    "sharing": "apps.sharing",
}
ON_A_GPU = {
    f"gpu_{name}": f"gpu.{name}"
    for name in ("gather", "writes", "small", "training", "sampling", "keyed", "recommender")
}
BY_NAME = {f"gpu_{name}": f"gpu.{name}" for name in ("trainer", "cards", "sweep")}
MODULES = ON_THE_CPU | ON_A_GPU | BY_NAME


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=", ".join(MODULES))
    parser.add_argument("--gpu", action="store_true", help="by default, run those for a GPU")
    parser.add_argument(
        "--quick", action="store_true", help="tiny sizes, whose ratios mean nothing"
    )
    parser.add_argument(
        "--kernels", action="store_true", help="also list where a GPU spends each call's time"
    )
    parser.add_argument("--out", type=Path, help="a folder for JSON and plots")
    options, failed = parser.parse_args(), []
    for name in options.names or (ON_A_GPU if options.gpu else ON_THE_CPU):
        # Each in a process of its own, which starts with no memory and no threads.
        arguments = name, Scale(options.quick, options.kernels), options.out
        process = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
        process.start()
        process.join()
        failed += [name] * (process.exitcode != 0)
    if options.out:
        report.write_headlines(options.out)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


def _run(name: str, scale: Scale, out: Path | None) -> None:
    module, results = importlib.import_module(f"benchmarks.{MODULES[name]}"), []
    print(module.__doc__, flush=True)
    for result in module.run(scale):
        results.append(result._replace(target=None) if scale.quick else result)
        print(f"  {results[-1]}", flush=True)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    peak = 1024 * max(usage.ru_maxrss for usage in usages)
    print(f"  the largest process held {peak / 2**20:,.0f} MiB, with the peers' data")
    if out:
        report.write(out, name, results, peak)


if __name__ == "__main__":
    main()
