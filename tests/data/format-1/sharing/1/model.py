from serving.server.model import TritonPythonModel  # noqa: F401
