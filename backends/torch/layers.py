from karush.core.layers import Layers


class TorchLayers(Layers):
    pass
