from tests.sharing.conftest import gate, start

__all__ = ["gate", "start"]
