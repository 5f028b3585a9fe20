name: maitre
title: maitre
description: Waits in maitre's queue for the model, and shows the place in line instead of an error.
version: 1.0.0
settings_sections: [agent]
per_project_config: true
per_agent_config: true
