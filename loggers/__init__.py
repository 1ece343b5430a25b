from surestep.loggers import TensorBoardLogger, WandbLogger, WrappedLogger

__all__ = ["TensorBoardLogger", "WandbLogger", "WrappedLogger"]
