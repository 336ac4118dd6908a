"""Sets up other drivers and CPUs in a folder, and runs the self-test on each. It takes too long for CI.

    python tests/long/drivers.py --folder /tmp/drivers wheel debian conda homebrew intel mesa zen5 nehalem arm64

It needs x86-64 Debian, the right to run apt-get, and conda, mamba or micromamba. Each driver is installed by the
command that qarray's own messages give. With `--pytest ARGUMENTS`, that runs in place of the self-test.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from qarray.cl.drivers import cures  # noqa: E402

PACKAGES = [
    "filelock",
    "ml_dtypes",
    "numpy",
    "platformdirs",
    "pyopencl",
    "tqdm",
    "pytest",
    "pytest-xdist",
    "hypothesis",
]
WHEEL = "pocl-binary-distribution==3.0"


def run(*command, **options):
    return subprocess.run([str(word) for word in command], check=True, **options)


def apt(*packages):
    run("apt-get", "install", "-qq", "-y", "--no-install-recommends", *packages, stdout=subprocess.DEVNULL)


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def environment(folder, *more):
    """The interpreter of a virtual environment with qarray's dependencies, and `more`."""
    python = folder / "bin/python"
    if not python.exists():
        run(sys.executable, "-m", "venv", folder)
    run(python, "-m", "pip", "install", "-q", *PACKAGES, *more)
    return python


def nothing_from_the_system(folder):
    (folder / "none").mkdir(exist_ok=True)
    return {"OCL_ICD_VENDORS": folder / "none"}


def conda_pocl(folder):
    prefix, (_, _, *what) = folder.parent / "conda-prefix", shlex.split(cures.CONDA)
    if not (prefix / "etc/OpenCL/vendors/pocl.icd").exists():
        tool = next(filter(shutil.which, ["micromamba", "mamba", "conda"]))
        run(tool, "create", "-q", "-y", "-p", prefix, *what)
    return prefix


# Each gives an interpreter, its environment variables, and words from the name of the driver that must be found.
def wheel(folder):
    return environment(folder, WHEEL), nothing_from_the_system(folder), "Language 3.0"


def debian(folder):
    apt(shlex.split(cures.APT)[-1])
    return environment(folder), {}, "debian"


def conda(folder):
    return environment(folder), {"CONDA_PREFIX": conda_pocl(folder)}, "Language 7"


def homebrew(folder):
    """Homebrew's layout, with conda's files in it."""
    return environment(folder), {"HOMEBREW_PREFIX": conda_pocl(folder)}, "Language 7"


def intel(folder):
    return environment(folder, *shlex.split(cures.INTEL)[2:]), {}, "Intel"


def mesa(folder):
    """Rusticl on the CPU, unpacked in the folder so that other programs do not find it. Mesa 22.3 miscomputes."""
    python, library = environment(folder), folder / "usr/lib/x86_64-linux-gnu/libRusticlOpenCL.so.1"
    needs = subprocess.check_output(["apt-cache", "depends", "--important", "mesa-opencl-icd"], text=True)
    apt(*(line.split()[1] for line in needs.splitlines() if line.split()[0] == "Depends:" and "<" not in line))
    run("apt-get", "download", "-qq", "mesa-opencl-icd", cwd=folder)
    run("dpkg", "-x", next(folder.glob("mesa-opencl-icd*.deb")), folder)
    return python, {"OCL_ICD_VENDORS": library, "RUSTICL_ENABLE": "llvmpipe", "LP_CL": "1"}, "rusticl"


def emulated(folder, cpu):
    """The bundled driver on another CPU, under qemu."""
    apt("qemu-user-static")
    native, variables, driver = wheel(folder)
    return (
        script(folder / "bin/python-qemu", f'exec qemu-x86_64-static -cpu {cpu} -0 "$0" {native} "$@"'),
        variables,
        driver,
    )


def zen5(folder):
    """A family that the driver's LLVM does not know. qemu has no AVX-512."""
    return emulated(folder, "EPYC-Milan,family=26,model=2,check=off")


def nehalem(folder):
    """No AVX at all."""
    return emulated(folder, "Nehalem,check=off")


def arm64(folder):
    """Debian's arm64 Python and PoCL under qemu, on a CPU with the dot product. It shows results, never speed."""
    apt("qemu-user-static", "binutils-aarch64-linux-gnu")
    version = subprocess.check_output(["/usr/bin/python3", "-V"], text=True).split()[1].rpartition(".")[0]
    interpreter, triplet = folder / f"usr/bin/python{version}", "aarch64-linux-gnu"
    if not (folder / "site").exists():
        for name in ("lists/partial", "debs/partial"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "status").touch()
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "APT::Sandbox::User": "root",
            "Dir::State::Lists": folder / "lists",
            "Dir::State::status": folder / "status",
            "Dir::Cache::archives": folder / "debs",
        }
        foreign = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        run(*foreign, "update")
        run(
            *foreign, "install", "-y", "--download-only", "--no-install-recommends", interpreter.name, "pocl-opencl-icd"
        )
        for package in (folder / "debs").glob("*.deb"):
            run("dpkg", "-x", package, folder)
        wheels = ["--only-binary=:all:", f"--python-version={version}", "--platform=manylinux_2_28_aarch64"]
        wheels.append("--platform=manylinux2014_aarch64")
        run(sys.executable, "-m", "pip", "install", "-q", "--target", folder / "site", *wheels, *PACKAGES)
    # The host's kernel starts children, so the linker that PoCL runs must be a program for the host.
    for name in ("ld", f"{triplet}-ld"):
        (folder / "usr/bin" / name).unlink(missing_ok=True)
    searched = " ".join(
        f"-L{path}" for path in (folder / "usr/lib" / triplet, *folder.glob(f"usr/lib/gcc/{triplet}/*"))
    )
    linker = shutil.which(f"{triplet}-ld")
    script(folder / "tools/ld", f'exec env -u LD_LIBRARY_PATH {linker} --sysroot={folder} {searched} "$@"')
    libraries = f"{folder}/usr/lib/{triplet}:{folder}/lib/{triplet}"
    emulator = f"qemu-aarch64-static -L {folder} -cpu neoverse-n1 -E PYTHONHOME={folder}/usr"
    python = script(folder / "python", f'exec {emulator} -E LD_LIBRARY_PATH={libraries} -0 "$0" {interpreter} "$@"')
    variables = {"PATH": f"{folder}/tools:{os.environ['PATH']}", "PYTHONPATH": f"{ROOT}:{folder}/site"}
    return python, variables | {"OCL_ICD_VENDORS": "libpocl.so.2"}, "debian"


SETUPS = {setup.__name__: setup for setup in (wheel, debian, conda, homebrew, intel, mesa, zen5, nehalem, arm64)}


def inherited(variables, cache):
    steering = ("OCL_", "POCL_", "CONDA_PREFIX", "HOMEBREW_PREFIX", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(steering)}
    given = {"PYTHONPATH": ROOT, "XDG_CACHE_HOME": cache, **variables}
    return kept | {name: str(value) for name, value in given.items()}


def passes(name, folder, pytest):
    """With a cold cache."""
    (folder / name).mkdir(parents=True, exist_ok=True)
    python, variables, driver = SETUPS[name](folder / name)
    with tempfile.TemporaryDirectory() as cache:
        variables = inherited(variables, cache)
        finding = f"import qarray as qa; print(*[d for d in qa.devices() if {driver!r} in d.driver][:1])"
        device = run(python, "-c", finding, env=variables, stdout=subprocess.PIPE, text=True).stdout.strip()
        if not device and name == "mesa":
            shown = run(python, "-m", "qarray", "info", env=variables, stdout=subprocess.PIPE, text=True).stdout
            print(shown)
            return "gave a wrong answer" in shown
        command = ["qarray", "selftest", "--limit", "1800", "--device", device] if device else ["qarray", "info"]
        if device and pytest:
            command, variables["QARRAY_TEST_DEVICES"] = ["pytest", *shlex.split(pytest)], device
        return subprocess.call([python, "-m", *command], env=variables, cwd=ROOT) == 0 and bool(device)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=SETUPS)
    parser.add_argument("--folder", type=Path, required=True, help="kept, and used again")
    parser.add_argument("--pytest", metavar="ARGUMENTS")
    given, lines = parser.parse_args(), []
    for name in given.names:
        print(f"\n=== {name}", flush=True)
        began, passed = time.monotonic(), passes(name, given.folder.resolve(), given.pytest)
        lines.append(f"{name:<10}{'passed' if passed else 'FAILED':<8}{time.monotonic() - began:5.0f} s")
    print("", *lines, sep="\n")
    return int(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
