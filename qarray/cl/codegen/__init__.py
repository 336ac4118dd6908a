"""Views as rows and columns, and expressions as OpenCL C."""
