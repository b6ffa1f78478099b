"""Values and decisions. Nothing here touches a process, a socket, a device or a clock."""
