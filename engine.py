from surestep.engine import Trainer

__all__ = ["Trainer"]
