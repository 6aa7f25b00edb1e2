import platform
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux", reason="needs setarch and pthreads")
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_csrc_under_a_sanitizer(sanitizer, tmp_path):
    def build_and_run(*sources):
        flags = ["-g", "-O1", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
        command = ["cc", *flags, f"-I{HERE.parents[1] / 'csrc'}", *sources]
        built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        # Older sanitizers cannot start among the widely random addresses of newer kernels.
        fixed_addresses = ["setarch", platform.machine(), "-R"]
        prefix = ["env"] if subprocess.run([*fixed_addresses, "true"]).returncode else fixed_addresses
        return (
            built
            if built.returncode
            else subprocess.run(
                [*prefix, "./a.out"], cwd=tmp_path, capture_output=True, errors="replace", timeout=120
            )
        )

    (tmp_path / "empty.c").write_text("int main(void) { return 0; }")
    if (trial := build_and_run("empty.c")).returncode:
        pytest.skip(f"the sanitizer does not work here: {trial.stderr[:200]}")
    done = build_and_run(HERE / "sanitized.c", *(HERE.parents[1] / "csrc").glob("*.c"))
    assert done.returncode == 0, done.stderr
