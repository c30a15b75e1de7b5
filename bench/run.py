"""Times the provider beside its peers. See docs/performance.md."""

import argparse
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import encoder
import generated
import report
import sharing
from contest import Settings, measure
from support import harness, zoo
from workloads import REAL

QUICK = ["minilm", "resnet", "decode"]


def beside_hand_written(settings: Settings) -> Iterator[str]:
    """Without a GPU, both sides run MLX's stock CPU kernels, so the ratio shows the provider's overhead."""
    device = "gpu" if settings.device == "gpu" else "cpu_as_gpu"
    minilm = settings.workload("minilm")
    contests = [(minilm.title, minilm.model, 1, "mlx")]
    if device == "gpu":
        contests.append((minilm.title, minilm.model, 1, "torch"))
        contests.append(("BERT-base, batch 32", lambda: generated.encoder(12, 768, 12), 32, "torch"))
    for title, model, batch, framework in contests:
        name, tools = {"mlx": ("hand-written MLX", "mlx-lm"), "torch": ("PyTorch eager", "export")}[framework]
        is_installed = importlib.util.find_spec(framework) is not None
        if settings.offline and not is_installed:
            yield f"- Not measured beside {name}: `{framework}` is not installed."
            continue
        python = Path(sys.executable) if is_installed else zoo.tools(tools)
        times = encoder.compare(model(), batch, device, framework, python, 8)
        yield f"- {title}, `device={device}`, over {name}: {report.timed(times)}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=REAL, help="these models, beside the CPU provider alone")
    parser.add_argument("--quick", action="store_true", help=f"{', '.join(QUICK)}, at their usual sizes")
    parser.add_argument("--offline", action="store_true", help="generated models in place of real ones")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md and its plot")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for each side")
    parser.add_argument(
        "--device", choices=harness.DEVICES, default="gpu" if "gpu" in harness.DEVICES else "cpu"
    )
    args = parser.parse_args()
    is_whole = not (args.only or args.quick)
    if args.write and not is_whole:
        parser.error("--write needs the whole benchmark")
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)
    settings = Settings(args.device, args.threads, args.offline, args.quick)
    if missing := set(args.only or []) - settings.workloads().keys():
        parser.error(f"--offline has no {', '.join(sorted(missing))}")
    lines = []
    results = []

    def say(line: str) -> None:
        print(line, flush=True)
        lines.append(line)

    say(f"{report.setting(settings)}\n\n{report.HEADER}")
    for name in args.only or (QUICK if args.quick else settings.workloads()):
        results.append(measure(settings, name))
        say(report.row(results[-1]))
    if not is_whole:
        return
    say("")
    for line in (*sharing.measure(settings), *beside_hand_written(settings)):
        say(line)
    if args.write:
        report.write("\n".join(lines), results)
    if not args.offline:
        # MLX's stock CPU kernels take a tenth of a second or more for each token.
        brief = ["--prompt", "8", "--steps", "4", "--repeats", "2"] if args.device != "gpu" else []
        subprocess.run([sys.executable, Path(__file__).with_name("decoder.py"), "mlx-lm", *brief], check=True)


if __name__ == "__main__":
    main()
