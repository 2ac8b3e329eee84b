package tightknit.yarn;

import static org.mockito.ArgumentMatchers.any;
import static org.mockito.ArgumentMatchers.anyBoolean;
import static org.mockito.Mockito.doAnswer;
import static org.mockito.Mockito.mock;
import static org.mockito.Mockito.when;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentMap;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.yarn.api.records.ApplicationAttemptId;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.Container;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ResourceMappings;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.ResourceMappings.AssignedResources;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.privileged.PrivilegedOperation;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.privileged.PrivilegedOperationExecutor;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.resources.CGroupsHandler;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.resources.ResourceHandler;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.ResourcePluginManager;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.deviceframework.DevicePluginAdapter;
import org.apache.hadoop.yarn.server.nodemanager.recovery.NMStateStoreService;

/**
 * Hadoop's real device framework. Mocks stand in for the containers, the store and all that needs
 * root.
 */
final class Framework {
  final DevicePluginAdapter adapter;
  final ResourceHandler handler;

  /** Each container's devices, as the state store would have them. */
  final Map<Integer, byte[]> stored = new HashMap<>();

  /** The arguments that container-executor would have got. */
  final List<String> fences = new ArrayList<>();

  private final ConcurrentMap<ContainerId, Container> containers = new ConcurrentHashMap<>();

  Framework(Configuration site, Class<?> plugin) throws Exception {
    Configuration conf = settings(site, plugin);
    NMStateStoreService store = mock(NMStateStoreService.class);
    doAnswer(
            call -> {
              AssignedResources assigned = new AssignedResources();
              assigned.updateAssignedResources(call.getArgument(2));
              Container container = call.getArgument(0);
              return stored.put(
                  (int) container.getContainerId().getContainerId(), assigned.toBytes());
            })
        .when(store)
        .storeAssignedResources(any(), any(), any());
    PrivilegedOperationExecutor executor = mock(PrivilegedOperationExecutor.class);
    when(executor.executePrivilegedOperation(any(), anyBoolean()))
        .then(
            call ->
                ""
                    + fences.add(
                        String.join(" ", call.<PrivilegedOperation>getArgument(0).getArguments())));
    Context context = mock(Context.class);
    when(context.getConf()).thenReturn(conf);
    when(context.getNMStateStore()).thenReturn(store);
    when(context.getContainers()).thenReturn(containers);

    ResourcePluginManager manager = new ResourcePluginManager();
    manager.initialize(context);
    adapter = (DevicePluginAdapter) manager.getNameToPlugins().get(GpuPlugin.RESOURCE);
    handler = adapter.createResourceHandler(context, mock(CGroupsHandler.class), executor);
    handler.bootstrap(conf);
  }

  static Configuration settings(Configuration site, Class<?> plugin) {
    Configuration conf = new YarnConfiguration();
    site.forEach(setting -> conf.set(setting.getKey(), setting.getValue()));
    conf.set("yarn.nodemanager.pluggable-device-framework.enabled", "true");
    conf.set("yarn.nodemanager.pluggable-device-framework.device-classes", plugin.getName());
    return conf;
  }

  static ContainerId id(int number) {
    return ContainerId.newContainerId(
        ApplicationAttemptId.newInstance(ApplicationId.newInstance(1, 1), 1), number);
  }

  Set<Device> start(int number, int gpus, Map<String, String> environment) throws Exception {
    Resource resource = Resource.newInstance(1024, 1);
    resource.setResourceValue(GpuPlugin.RESOURCE, gpus);
    Container container = add(number);
    when(container.getResource()).thenReturn(resource);
    when(container.getLaunchContext())
        .thenReturn(ContainerLaunchContext.newInstance(null, environment, null, null, null, null));
    handler.preStart(container);
    return devices(number);
  }

  Set<Device> recover(int number, byte[] record) throws Exception {
    ResourceMappings mappings = new ResourceMappings();
    mappings.addAssignedResources(GpuPlugin.RESOURCE, AssignedResources.fromBytes(record));
    when(add(number).getResourceMappings()).thenReturn(mappings);
    handler.reacquireContainer(id(number));
    return devices(number);
  }

  Container container(int number) {
    return containers.get(id(number));
  }

  Set<Device> devices(int number) {
    return adapter.getDeviceMappingManager().getAllocatedDevices(GpuPlugin.RESOURCE, id(number));
  }

  private Container add(int number) {
    Container container = mock(Container.class);
    when(container.getContainerId()).thenReturn(id(number));
    containers.put(id(number), container);
    return container;
  }

  void stop() {
    if (adapter.getDevicePlugin() instanceof GpuPlugin) {
      ((GpuPlugin) adapter.getDevicePlugin()).stop();
    }
  }
}
