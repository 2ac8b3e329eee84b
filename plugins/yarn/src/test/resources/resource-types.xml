<?xml version="1.0"?>
<configuration>
  <property>
    <name>yarn.resource-types</name>
    <value>nvidia.com/gpu</value>
  </property>
</configuration>
