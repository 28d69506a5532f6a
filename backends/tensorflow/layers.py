from karush.core.layers import Layers


class TensorFlowLayers(Layers):
    pass
