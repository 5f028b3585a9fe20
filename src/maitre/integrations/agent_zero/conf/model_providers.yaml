chat:
  maitre:
    name: maitre
    litellm_provider: openai
    models_list:
      endpoint_url: /models
      default_base: http://host.docker.internal:4777/v1
    kwargs:
      api_base: http://host.docker.internal:4777/v1
