"""A user's tests, which test_markers.py runs. Each is the first to use some library of NVIDIA's."""

import pytest

MIB = 1 << 20
kept = []


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def model(torch):
    layers = torch.nn.Conv1d(8, 8, 3, padding=1), torch.nn.Linear(256, 256)
    return torch.nn.Sequential(*layers).cuda()


@pytest.mark.no_gpu_leaks
@pytest.mark.limit_gpu_memory("256MiB")
def test_torch_sound(torch, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.fft.rfft(model(torch.randn(4, 8, 256, device="cuda"))).abs().sum().backward()
    optimizer.step()


@pytest.mark.limit_gpu_memory("100MiB")
def test_torch_over(torch):
    torch.empty(128 * MIB, dtype=torch.uint8, device="cuda")  # torch over


@pytest.mark.no_gpu_leaks
def test_torch_leak(torch):
    kept.append(torch.empty(32 * MIB, dtype=torch.uint8, device="cuda"))  # torch leak


@pytest.mark.no_gpu_leaks
@pytest.mark.limit_gpu_memory("256MiB")
def test_cupy_sound(cupy):
    matrix = cupy.random.rand(250, 250)
    assert cupy.fft.fft(matrix @ matrix).get().shape == (250, 250)


@pytest.mark.limit_gpu_memory("100MiB")
def test_cupy_over(cupy):
    cupy.empty(128 * MIB, "uint8")  # cupy over


@pytest.mark.no_gpu_leaks
def test_cupy_leak(cupy):
    kept.append(cupy.empty(32 * MIB, "uint8"))  # cupy leak
