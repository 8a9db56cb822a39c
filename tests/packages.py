#!/usr/bin/env python3
"""Each package that `make package` made, unpacked outside the checkout: its program serves its toy
model, and its example builds against its library and generates.

Standard library only.
"""

import argparse
import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness.report import require, run_checks
from harness.server import ROOT, serve

QUESTIONS = "What is the capital of Peru?\nWhat is the capital of Japan?\n"
ANSWERS = "The capital of Peru is Lima.\nThe capital of Japan is Tokyo.\n"


def run(*command: str | Path, text: str = "") -> str:
    result = subprocess.run(command, input=text, capture_output=True, text=True, cwd="/")
    require(result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def require_modules_are_dependencies(deb: Path, folder: Path) -> None:
    """The example would not notice, since this machine has all that the build needed."""
    depends = re.findall(r"[\w.+-]+", run("dpkg-deb", "--field", deb, "Depends"))
    config = next(folder.rglob("hadalConfig.cmake")).read_text()
    for module in re.findall(r"IMPORTED_TARGET (\S+)\)", config):
        owner = run("dpkg-query", "--search", f"*/pkgconfig/{module}.pc").split(":")[0]
        require(owner in depends, f"{deb.name} does not depend on {owner}")


def unpack_debs(packages: Path, folder: Path) -> Path:
    debs = sorted(packages.glob("*.deb"))
    require(len(debs) == 2, f"expected hadal and hadal-dev, found {debs}")
    for deb in debs:
        require("libfmt" in run("dpkg-deb", "--field", deb, "Depends"), f"{deb} lacks its Depends")
        run("dpkg-deb", "--extract", deb, folder)
    require_modules_are_dependencies(next(packages.glob("hadal-dev*.deb")), folder)
    return folder / "usr"


def unpack_archive(packages: Path, folder: Path) -> Path:
    (archive,) = packages.glob("*.tar.gz")
    run("tar", "--extract", "--file", archive, "--directory", folder, "--strip-components=1")
    return folder


def check(unpack: Callable[[Path, Path], Path], packages: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        prefix = unpack(packages, Path(folder))
        require((prefix / "lib/systemd/system/hadal.service").is_file(), "there is no unit")
        toy = prefix / "share/hadal/examples/toy-v4"
        with serve(prefix / "bin/hadal", toy) as server:
            messages = [{"role": "user", "content": QUESTIONS.splitlines()[0]}]
            choice = server.generate("/v1/chat/completions", messages=messages, temperature=0)
            require(choice["message"]["content"] == ANSWERS.splitlines()[0], f"it said {choice}")
            require(b"<title>Hadal" in server.request("/"), "there is no chat page")

        for file in prefix.rglob("*.cmake"):
            require(str(ROOT) not in file.read_text(), f"{file} refers to the checkout")
        build = Path(folder) / "build"
        source = toy.with_name("batch")
        run("cmake", "-G", "Ninja", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
        run("cmake", "--build", build)
        answers = run(build / "batch", toy, text=QUESTIONS)
        require(answers == ANSWERS, f"the example said {answers!r}")
    return "serves, and the example builds and generates"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packages", type=Path, default=ROOT / "build/packages")
    packages = parser.parse_args().packages.resolve()
    return run_checks(
        (name, functools.partial(check, unpack, packages))
        for name, unpack in ((".deb", unpack_debs), (".tar.gz", unpack_archive))
    )


if __name__ == "__main__":
    sys.exit(main())
