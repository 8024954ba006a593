import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Acts like a managed service: refuses each config that the topic's name contains, without naming it. */
public class RefusingTopicPolicy implements CreateTopicPolicy {
    @Override
    public void validate(RequestMetadata request) {
        if (request.configs().keySet().stream().anyMatch(request.topic()::contains)) {
            throw new PolicyViolationException("unsupported topic configuration");
        }
    }

    @Override
    public void configure(Map<String, ?> configs) {}

    @Override
    public void close() {}
}
