package org.apache.hadoop.yarn.server.nodemanager.webapp.tightknit;

import com.fasterxml.jackson.annotation.JsonAutoDetect.Visibility;
import com.fasterxml.jackson.annotation.PropertyAccessor;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.io.OutputStream;
import java.lang.annotation.Annotation;
import java.lang.reflect.Type;
import javax.ws.rs.Produces;
import javax.ws.rs.core.MediaType;
import javax.ws.rs.core.MultivaluedMap;
import javax.ws.rs.ext.MessageBodyWriter;
import javax.ws.rs.ext.Provider;
import org.apache.hadoop.yarn.server.nodemanager.webapp.dao.NMDeviceResourceInfo;

/**
 * Fills in the assigned devices of the NodeManager's REST resource, each of which Hadoop 3.5.0
 * writes as an empty object. The other fields stay as that release has them.
 *
 * <p>It is in Hadoop's package because the NodeManager's web server looks for providers there.
 * Earlier releases, which have no such fault, do not load it.
 */
@Provider
@Produces(MediaType.APPLICATION_JSON)
public final class AssignmentsWriter implements MessageBodyWriter<NMDeviceResourceInfo> {
  private final ObjectMapper json =
      new ObjectMapper()
          .setVisibility(PropertyAccessor.ALL, Visibility.NONE)
          .setVisibility(PropertyAccessor.FIELD, Visibility.ANY);

  /** The web server calls this. */
  public AssignmentsWriter() {}

  @Override
  public boolean isWriteable(
      Class<?> type, Type generic, Annotation[] annotations, MediaType media) {
    return type == NMDeviceResourceInfo.class;
  }

  @Override
  public long getSize(
      NMDeviceResourceInfo devices,
      Class<?> type,
      Type generic,
      Annotation[] annotations,
      MediaType media) {
    return -1;
  }

  @Override
  public void writeTo(
      NMDeviceResourceInfo devices,
      Class<?> type,
      Type generic,
      Annotation[] annotations,
      MediaType media,
      MultivaluedMap<String, Object> headers,
      OutputStream body)
      throws IOException {
    ObjectNode reply = json.valueToTree(devices);
    body.write(json.writeValueAsBytes(reply.put("type", "nmDeviceResourceInfo")));
  }
}
