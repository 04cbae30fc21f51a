"""Keeps a budget by the real count of bytes: drops or parks saved tensors to make room."""
