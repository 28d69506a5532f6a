class Layers:
    pass
