package tightknit.yarn;

import static org.mockito.Mockito.mock;

import java.io.IOException;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.exceptions.ConfigurationException;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.DefaultContainerExecutor;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.privileged.PrivilegedOperationExecutor;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.resources.CGroupsHandler;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.resources.ResourceHandler;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.resources.ResourceHandlerException;
import org.apache.hadoop.yarn.server.nodemanager.executor.ContainerStartContext;

/**
 * Calls the GPUs' handler when LinuxContainerExecutor would, which needs root and a setuid program.
 */
final class UnprivilegedExecutor extends DefaultContainerExecutor {
  private ResourceHandler gpus;

  @Override
  public void init(Context node) throws IOException {
    gpus =
        node.getResourcePluginManager()
            .getNameToPlugins()
            .get(GpuPlugin.RESOURCE)
            .createResourceHandler(
                node, mock(CGroupsHandler.class), mock(PrivilegedOperationExecutor.class));
    try {
      gpus.bootstrap(getConf());
    } catch (ResourceHandlerException failure) {
      throw new IOException(failure);
    }
  }

  @Override
  public int launchContainer(ContainerStartContext launch)
      throws IOException, ConfigurationException {
    ContainerId id = launch.getContainer().getContainerId();
    try {
      gpus.preStart(launch.getContainer());
      try {
        return super.launchContainer(launch);
      } finally {
        gpus.postComplete(id);
      }
    } catch (ResourceHandlerException failure) {
      throw new IOException(failure);
    }
  }
}
