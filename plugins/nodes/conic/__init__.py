"""Cone programs, written in cvxpy."""
