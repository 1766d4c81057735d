default_stage:
  default_modifiers:
    QuantizationModifier:
      targets: [Linear]
      ignore: [lm_head, 're:.*mlp.gate$']
      scheme: MXFP4A16
      bypass_divisibility_checks: false
      requires_calibration_data: false
