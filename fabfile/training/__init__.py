"""Distributed jobs: roles, rendezvous variables and MPI."""
