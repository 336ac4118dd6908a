"""The OpenCL backend. Private: nothing here is part of the public interface."""
