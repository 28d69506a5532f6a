from karush.core.kernels import Kernels


class TorchKernels(Kernels):
    pass
