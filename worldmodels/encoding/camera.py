from dataclasses import dataclass
class Camera: ...
@dataclass(frozen=True)
class CameraConfig:
    seed: int = 0
    progress: bool = False
def looks_like_camera(space): return False
