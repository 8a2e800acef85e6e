def list_devices(kind: str | None = None) -> list[str]:
    return ["cpu"] if kind != "gpu" else []
