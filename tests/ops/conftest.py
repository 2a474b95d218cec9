from tests.gpu.conftest import device, empty_cache_directory, fake_gpu, tf32

__all__ = ["device", "empty_cache_directory", "fake_gpu", "tf32"]
