"""The backend as ggml and a new user meet it."""

import json
import platform
import re
import shutil
import subprocess
import sys

import pytest
from conftest import HERE, PACKAGES, installed

H100 = "gpus=9.0"
EXAMPLES = HERE.parents[1] / "docs/examples"


def bench(host, model, *options, **settings):
    return host.run("llama-bench", "-m", model, "-p", 0, "-n", 2, "-r", 1, *options, **settings)


def own_lines(log):
    return [line for line in log.splitlines() if line.startswith("kernlet:")]


def test_random_graphs_give_the_results_of_the_cpu(host):
    assert "all agree" in host.run("random_graphs.py", 300)


def test_one_small_archive_has_everything(gpu_host, model):
    assert next(PACKAGES.glob("kernlet-ggml-sm90-*.tar.gz")).stat().st_size <= 8_000_000
    doctor = gpu_host.run(gpu_host.prefix / "bin/kernlet", "doctor", gpus=H100)
    line = re.search("To use it in llama.cpp: (.*)", doctor)[1]
    script = f"unset GGML_BACKEND_PATH; {line}; {gpu_host.root}/bin/llama-bench --list-devices"
    assert "KERNLET0" in gpu_host.run("/bin/sh", "-c", script, gpus=H100)
    assert "tg2" in bench(gpu_host, model(), gpus=H100)


def test_each_gpu_is_a_device(gpu_host, model):
    assert "all is well" in gpu_host.run("on_fake_gpus.py", gpus="gpus=9.0,9.0")
    log = bench(gpu_host, model("qwen35"), "-v", gpus="gpus=9.0,9.0")
    assert all(f"KERNLET{index} compute buffer" in log for index in (0, 1))
    assert "0000:c2:00.0" in log


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it passes structs as x86 does")
def test_a_repeated_graph_is_captured_and_nothing_leaks(gpu_host, model):
    log = gpu_host.run("load_and_free.py", model(), gpus=H100)
    (first_objects, first_launches), (last_objects, last_launches) = re.findall(
        r"objects (\d+) graph launches (\d+)", log
    )
    assert last_objects == first_objects
    assert (int(first_launches), int(last_launches)) == (2, 200)


def test_a_model_that_is_too_large_gives_the_hosts_own_error(gpu_host, model):
    log = bench(gpu_host, model(), "-v", gpus=f"{H100};memory=500000", check=False)
    assert "unable to allocate KERNLET0 buffer" in log


@pytest.mark.parametrize(
    ("packages", "machine", "remedy"),
    [
        (["ggml-sm90"], "gpus=9.0;init=100", "GPU"),
        (["ggml-sm90"], "gpus=8.9", "kernlet-ggml-sm89"),
        (["ggml-sm90"], "gpus=9.0;driver=11080", "driver"),
        (["core", "sm90", "llm", "ggml"], H100, "kernlet-ggml-sm90"),
        (["core", "sm90", "ggml"], H100, "kernlet-ggml-sm90"),
    ],
)
def test_what_is_missing_takes_one_line_and_the_cpu_goes_on(tmp_path, model, packages, machine, remedy):
    log = bench(installed(tmp_path, *packages), model(), gpus=machine)
    (line,) = own_lines(log)
    assert remedy in line
    assert "tg2" in log


@pytest.mark.parametrize(
    ("version", "reason"),
    [("0.9.4", "is too old"), ("0.0.6191", "is too old"), ("1.1.0", "is too new"), ("1.0.0", "lacks")],
)
def test_an_unknown_ggml_is_declined(host, tmp_path, version, reason):
    library = tmp_path / "libggml-base.so.0"
    source = f'const char* ggml_version(void) {{ return "{version}"; }}'
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=source, text=True, check=True)
    script = f"import ctypes; ctypes.CDLL({str(library)!r}); print(ctypes.CDLL({host.backend!r}).ggml_backend_init())"
    log = host.run(sys.executable, "-c", script)
    assert f"kernlet: ggml {version} {reason}" in log
    assert log.endswith("0\n")


def test_python_needs_one_call(host, tmp_path):
    """A module that only loads ggml stands for llama-cpp-python."""
    install = ["install", "--quiet", "--no-index", "--find-links", PACKAGES, "--prefix", tmp_path, "kernlet-ggml"]
    host.run(sys.executable, "-m", "pip", *install)
    packages = next(tmp_path.glob("lib*/python*/site-packages"))
    (packages / "llama_cpp.py").write_text(f"import ctypes; ggml = ctypes.CDLL({str(host.libraries / 'libggml.so')!r})")
    script = (
        "import kernlet.ggml, llama_cpp; before = llama_cpp.ggml.ggml_backend_dev_count(); "
        "print(kernlet.ggml.register(), kernlet.ggml.register(), llama_cpp.ggml.ggml_backend_dev_count() - before)"
    )
    assert host.run(sys.executable, "-c", script, PYTHONPATH=str(packages)).endswith("True True 1\n")
    log = host.run(sys.executable, "-c", script, gpus="gpus=7.5", PYTHONPATH=str(packages))
    assert "kernlet-ggml-sm75" in log
    assert log.endswith("False False 0\n")
    doctor = host.run(packages / "kernlet/bin/kernlet", "doctor", "--json")
    assert json.loads(doctor)["ggml_backend"] == str(packages / "kernlet/lib/libggml-kernlet.so")


def test_dotnet_needs_one_call(host, tmp_path):
    """The NuGet packages' libraries lie as .NET lays them out, and a few lines stand for LLamaSharp."""
    if shutil.which("mcs") is None:
        pytest.skip("it needs Mono's compiler, mcs")
    for name in ("core", "llm", "ggml"):
        shutil.unpack_archive(next(PACKAGES.glob(f"kernlet-{name}.[0-9]*.nupkg")), tmp_path, "zip")
    native = next(tmp_path.glob("runtimes/*/native"))
    shutil.copytree(next(tmp_path.glob("plugins/*")), native / "kernlet")
    (native / "Host.cs").write_text(f"""static class Host {{
        [System.Runtime.InteropServices.DllImport("{host.libraries}/libggml.so")]
        static extern long ggml_backend_dev_count();
        static void Main() {{
          long before = ggml_backend_dev_count();
          System.Console.WriteLine(Kernlet.Register() + " " + (ggml_backend_dev_count() - before));
        }}
    }}""")
    host.run(shutil.which("mcs"), f"-out:{native}/host.exe", native / "Host.cs", EXAMPLES / "llamasharp/Kernlet.cs")
    assert host.run(shutil.which("mono"), native / "host.exe").endswith("True 1\n")
