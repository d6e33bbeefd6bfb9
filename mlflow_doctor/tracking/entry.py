"""The entry point that MLflow loads while it is being imported."""


class AttachOnImport:
    def in_context(self) -> bool:
        return False
