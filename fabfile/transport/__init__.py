"""Fabric connections and groups over OpenSSH, logins, and the agent's client."""
