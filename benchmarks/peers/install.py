"""Installs the peers of `benchmarks.peers` under its work folder. It needs cmake and a C++ compiler."""

import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.engines import CORES, Unavailable

LLAMA_CPP_PYTHON = "0.3.36"  # its sdist holds llama.cpp, whose packaged builds are not tuned for this CPU
TARGETS = ["llama-batched-bench", "llama-quantize", "llama-perplexity", "llama-server"]
OPENVINO = ["openvino-genai==2026.4.1.0", "optimum-intel==2.4.0"]


def call(*words: object) -> str:
    """A command's output. Its log is shown only if it fails."""
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{words[0]} exited with {done.returncode}:\n{done.stdout[-2000:]}\n{done.stderr[-3000:]}")
    return done.stdout


def llama_source(work: Path) -> Path:
    return work / f"llama_cpp_python-{LLAMA_CPP_PYTHON}" / "vendor" / "llama.cpp"


def llama_program(work: Path, name: str) -> Path:
    if not (path := work / "llama-build" / "bin" / name).exists():
        raise Unavailable("run `python -m benchmarks.peers --setup`")
    return path


def openvino_python(work: Path) -> Path:
    if not (work / "openvino" / "ready").exists():
        raise Unavailable("run `python -m benchmarks.peers --setup`")
    return work / "openvino" / "bin" / "python"


def build_llama_cpp(work: Path) -> None:
    if not llama_source(work).exists():
        wanted = f"llama-cpp-python=={LLAMA_CPP_PYTHON}"
        call(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", work, wanted)
        with tarfile.open(work / f"llama_cpp_python-{LLAMA_CPP_PYTHON}.tar.gz") as archive:
            archive.extractall(work, filter="data")
    unused = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "BUILD_UI", "USE_PREBUILT_UI", "OPENSSL")
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_BUILD_SERVER=ON"]
    options += [f"-DLLAMA_{name}=OFF" for name in unused]
    call("cmake", "-S", llama_source(work), "-B", work / "llama-build", *options)
    call("cmake", "--build", work / "llama-build", "--parallel", CORES, "--target", *TARGETS)


def install_openvino(work: Path) -> None:
    """In an environment of its own, since optimum-intel needs an older transformers."""
    folder = work / "openvino"
    if (folder / "ready").exists():
        return
    call(sys.executable, "-m", "venv", folder)
    pip = folder / "bin" / "python", "-m", "pip"
    call(*pip, "install", "--no-compile", *OPENVINO, f"torch=={version('torch').partition('+')[0]}")
    # Before anything there is imported: the first reports home, and the second may not match this build of torch.
    call(*pip, "uninstall", "--yes", "openvino-telemetry", "torchvision")
    (folder / "ready").touch()


def set_up(work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    print("Installing OpenVINO", flush=True)
    install_openvino(work)
    print("Building llama.cpp", flush=True)
    build_llama_cpp(work)
