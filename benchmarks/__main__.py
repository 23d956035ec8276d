import argparse
import importlib

from benchmarks.measure import Scale

ON_THE_CPU = (
    "gather",
    "two_ranks",
    "training",
    "files",
    "sampling",
    "graphs",
    "prefetch",
    "balance",
    "sharing",
)
ON_A_GPU = ("gpu_gather", "gpu_training", "gpu_sampling")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=", ".join((*ON_THE_CPU, *ON_A_GPU, "gpu_trainer")))
    parser.add_argument("--gpu", action="store_true", help="by default, run those for a GPU")
    parser.add_argument(
        "--quick", action="store_true", help="tiny sizes, whose ratios mean nothing"
    )
    options = parser.parse_args()
    for name in options.names or (ON_A_GPU if options.gpu else ON_THE_CPU):
        module = importlib.import_module(f"benchmarks.{name}")
        print(module.__doc__)
        for result in module.run(Scale(options.quick)):
            print(f"  {result._replace(target=None) if options.quick else result}", flush=True)


if __name__ == "__main__":
    main()
