"""Kronecker-factored curvature, shared by K-FAC and Hadron."""
