from karush.core.kernels import Kernels


class TensorFlowKernels(Kernels):
    pass
