"""The requests, replies and journal records that pass between the controller and the agent."""
